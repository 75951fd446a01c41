"""Puts the parts together, serves, and shuts down cleanly."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tensord_server.engine.budget import Budget
from tensord_server.engine.cache import CompileCache
from tensord_server.engine.demand import Backlog
from tensord_server.engine.disk import DiskCache
from tensord_server.engine.engine import Engine
from tensord_server.engine.gpu import find_gpu
from tensord_server.rpc.health import Health
from tensord_server.rpc.inference.reflection import pool_with
from tensord_server.rpc.inference.service import PUBLIC_NAME, Inference
from tensord_server.rpc.listener import Listener
from tensord_server.rpc.runtime import Runtime
from tensord_server.rpc.settings import Settings
from tensord_server.rpc.unary import SERVICE
from tensord_server.serving.library import Library
from tensord_server.sessions.durability import Durability
from tensord_server.sessions.registry import Registry
from tensord_server.sessions.replica import ReplicaRegistry
from tensord_server.store.opening import open_store
from tensord_server.telemetry.exposition import Levels, exposition

_DRAIN_SECONDS = 25
# A replica goes on serving this long after it says that it is stopping, so that its proxy notices.
_NOTICE_SECONDS = 1.5
_WATCH_SECONDS = 0.1


@contextlib.asynccontextmanager
async def serving(settings: Settings, listener: Listener) -> AsyncIterator[None]:
    """Serves for the length of the block, then lets the steps under way finish."""
    server, gate, probes = listener.server, listener.gate, listener.probes
    gpu = find_gpu(settings.device)
    store = open_store(settings.data, settings.store)
    disk = DiskCache(settings.data / "compiled")
    cache = CompileCache(
        settings.cache_entries, settings.max_compile_seconds, disk, max(settings.cpus, 2), gpu
    )
    budget = Budget(settings.max_memory, settings.max_tenant_memory)
    # More threads than cores, so that a few long steps don't make all short ones wait.
    engine = Engine(
        budget, Backlog(settings.max_queued), cache, settings.cpus + 4, settings.max_step_work
    )
    registry = (ReplicaRegistry if store.is_shared else Registry)(
        settings.max_sessions, settings.max_tenant_sessions, Durability(store, engine)
    )
    library = Library(registry, engine, settings.models, settings.model, settings.cpus)

    def scrape(authorization: str) -> bytes:
        levels = Levels(
            is_ready=probes.is_ready,
            calls=sum(engine.backlog.calls.copy().values()),
            sessions=sum(registry.counts.copy().values()),
            max_sessions=settings.max_sessions,
            cache_entries=len(cache.entries),
            memory=budget.used,
            max_memory=budget.limit,
            tenant_memory={name: memory.used for name, memory in budget.tenants.copy().items()},
            max_tenant_memory=budget.tenant_limit,
        )
        return exposition(levels, names_tenants=gate.is_admin(authorization))

    probes.scrape = scrape
    await library.load_all()
    runtime = Runtime(registry, engine, library, gate)
    runtime.add_to(server)
    # Replicas are reached through their proxy, and what was promised TLS never goes in the clear.
    if not (settings.store or settings.tls_cert):
        await runtime.shortcuts.listen(listener.address)
    inference = Inference(registry, library, engine, gate)
    inference.add_to(server)
    checks = Health()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
    names = [SERVICE.full_name, PUBLIC_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    files = SERVICE.file, health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR
    pool = pool_with(*(file.serialized_pb for file in files))
    reflection.enable_server_reflection(names, server, pool)

    await server.start()
    probes.is_ready = True
    try:
        yield
    finally:
        probes.is_ready = False
        await checks.enter_graceful_shutdown()
        if store.is_shared:
            await asyncio.sleep(_NOTICE_SECONDS)
        gate.drain()
        # Once they have been told that it is not serving.
        asyncio.get_running_loop().call_later(_WATCH_SECONDS, checks.end_watches)
        await asyncio.gather(server.stop(_DRAIN_SECONDS), runtime.shortcuts.drain(_DRAIN_SECONDS))
        engine.close()
        await store.close()
