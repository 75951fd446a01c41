"""Which models are served: the operator's files, and each tenant's published functions.

A call is bound to a model when it arrives, so replacing or dropping one here fails no call.
"""

import asyncio
import collections
import contextlib
import logging
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from tensord.ir.errors import (
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.graphs import decode_program
from tensord_server.engine.engine import Engine
from tensord_server.engine.runnable import Runnable
from tensord_server.models import files
from tensord_server.serving.files import FileModel
from tensord_server.serving.leases import LEASE_SECONDS, Leases
from tensord_server.serving.model import Model
from tensord_server.serving.published import PublishedFunction
from tensord_server.sessions.registry import Opening, Registry
from tensord_server.store.changes import ConflictError

_NAME = re.compile(r"\w[\w.-]{0,127}")
# Starts the names of the sessions that stand in for published functions' scratch parents.
_COPIED_PARENT = "published/"

_log = logging.getLogger("tensord")


@dataclass
class Entry:
    name: str
    model: Model | None = None
    # Why the last load failed.
    error: str = ""
    # Of a published function that was read from the store.
    checksum: int | None = None

    @property
    def status(self) -> str:
        return "ready" if self.model else "failed" if self.error else "unloaded"


class Library:
    def __init__(
        self,
        registry: Registry,
        engine: Engine,
        folder: Path | None,
        references: dict[str, str],
        threads: int,
    ) -> None:
        self._registry, self._engine, self._store = registry, engine, registry.durability.store
        self._folder, self._references, self._threads = folder, references, threads
        self._files: dict[str, Entry] = {}
        self._functions: dict[tuple[str, str], Entry] = {}
        self._leases = Leases(self._store, self._adopt) if self._store.is_shared else None
        # One change at a time, so that the last one asked for is the one that stands.
        self._changing = asyncio.Lock()

    def renewal(self, tenant: str, name: str = "") -> asyncio.Future[None] | None:
        """What to wait for, if anything, before asking about this model or all of the tenant's."""
        is_a_file = name in self._files and self._files[name].model
        if self._leases is None or (is_a_file and (tenant, name) not in self._functions):
            return None
        return self._leases.renewal(tenant)

    def entries(self, tenant: str) -> list[Entry]:
        """Files that have appeared in the folder since are listed as unloaded."""
        provided = {name: Entry(name) for name in self._sources()}
        kept = {
            name: entry for name, entry in self._files.items() if entry.model or name in provided
        }
        own = {name: entry for (owner, name), entry in self._functions.items() if owner == tenant}
        return [entry for _, entry in sorted((provided | kept | own).items())]

    def entry(self, tenant: str, name: str) -> Entry:
        """That of a model which is ready."""
        entry = self._functions.get((tenant, name)) or self._files.get(name)
        if entry is not None and entry.model is not None:
            return entry
        if entry is not None and entry.error:
            raise FailedPreconditionError(f"model {name!r} failed to load: {entry.error}")
        ready = [repr(e.name) for e in self.entries(tenant) if e.model]
        problem = f"model {name!r} is unloaded" if entry else f"there is no model {name!r:.100}"
        raise NotFoundError(f"{problem}; those served are: {', '.join(ready) or 'none'}")

    def find(self, tenant: str, name: str) -> Model:
        model = self.entry(tenant, name).model
        assert model is not None
        return model

    def is_published(self, tenant: str, name: str) -> bool:
        return (tenant, name) in self._functions

    # The operator's files

    def _sources(self) -> dict[str, list[str]]:
        """For each name, what provides it. More than one is the operator's mistake."""
        sources: dict[str, list[str]] = collections.defaultdict(list)
        paths = sorted(self._folder.glob("[!.]*")) if self._folder else []
        for path in paths:
            if path.is_dir():
                sources[path.name].append(str(path))
            elif path.suffix.lower() in files.SUFFIXES:
                sources[path.stem].append(str(path))
        return {**sources, **{name: [source] for name, source in self._references.items()}}

    async def load_all(self) -> None:
        """A model that fails is logged and listed with its cause, and the others serve."""
        for name in self._sources():
            with contextlib.suppress(Error):
                await self.load(name)
        for key, stored in self._store.reader.functions().items():
            self._functions[key] = self._stored_entry(*key, *stored)

    async def load(self, name: str) -> None:
        async with self._changing:
            if (sources := self._sources().get(name)) is None:
                raise NotFoundError(f"the operator has provided no model {name!r:.100}")
            entry = self._files.setdefault(name, Entry(name))
            try:
                if len(sources) > 1:
                    both = " and ".join(Path(source).name for source in sources)
                    raise InvalidArgumentError(f"{both} both provide it")
                loaded = await asyncio.to_thread(self._read, sources[0])
            except Exception as error:
                _log.error("the model %r failed to load: %r", name, str(error))
                entry.error = _without_folders(str(error), sources)
                raise FailedPreconditionError(
                    f"model {name!r} failed to load: {entry.error}"
                ) from None
            entry.model, entry.error = FileModel(name, loaded, self._engine), ""
            _log.info("loaded the model %r", name)

    def _read(self, source: str) -> files.Loaded:
        has_gpu = self._engine.cache.gpu is not None
        return files.load(files.resolve(source), self._threads, has_gpu=has_gpu)

    async def unload(self, name: str) -> None:
        async with self._changing:
            if name not in self._files and name not in self._sources():
                raise NotFoundError(f"there is no model {name!r:.100}")
            self._files[name] = Entry(name)

    # Published functions

    def _function(self, tenant: str, request: pb.PublishRequest) -> PublishedFunction:
        runnable = Runnable(decode_program(request.program), tenant)
        names = list(request.inputs), list(request.outputs)
        return PublishedFunction(
            request.name, runnable, *names, request.parent, self._registry, self._engine
        )

    def _stored_entry(self, tenant: str, name: str, checksum: int, data: bytes | None) -> Entry:
        try:
            if data is None:
                raise InvalidArgumentError("its stored form is damaged; publish it again")
            function = self._function(tenant, pb.PublishRequest.FromString(data))
        except Error as error:
            return Entry(name, error=error.message, checksum=checksum)
        return Entry(name, function, checksum=checksum)

    async def _adopt(self, tenant: str, checksums: dict[str, int]) -> None:
        """Takes over what has been published or withdrawn on other replicas."""

        def read(name: str) -> dict[tuple[str, str], Entry]:
            found = self._store.reader.functions(tenant=tenant, name=name)
            return {key: self._stored_entry(*key, *stored) for key, stored in found.items()}

        for owner, name in list(self._functions):
            if owner == tenant and name not in checksums:
                del self._functions[tenant, name]
        for name, checksum in checksums.items():
            if self._functions.get((tenant, name), Entry(name)).checksum != checksum:
                self._functions.update(await self._store.read(read, name))
            await self._registry.fetch(tenant, _parent_of(self._functions.get((tenant, name))))

    async def publish(self, tenant: str, request: pb.PublishRequest) -> None:
        name = request.name
        if not _NAME.fullmatch(name):
            raise InvalidArgumentError(
                f"a model's name is letters, digits and _.-, not {name!r:.60}"
            )
        if name in self._sources() or self._files.get(name, Entry(name)).model:
            raise FailedPreconditionError(
                f"the operator serves a model {name!r}; choose another name"
            )
        function = await self._engine.in_thread(self._function, tenant, request, tenant=tenant)
        async with self._changing:
            if request.parent:
                await self._registry.fetch(tenant, request.parent)
                parent = self._registry.find(tenant, request.parent)
                if not parent.name:
                    copy = f"{_COPIED_PARENT}{name}/{secrets.token_hex(4)}"
                    parent = await self._registry.open(tenant, Opening(copy, parent.id))
                function.parent = request.parent = parent.name
            await self._store.set_function(tenant, name, request.SerializeToString())
            old = self._functions.get((tenant, name))
            self._functions[tenant, name] = Entry(name, function)
        await self._retire(tenant, name, old)

    async def withdraw(self, tenant: str, name: str) -> None:
        async with self._changing:
            await self._store.set_function(tenant, name, None)
            old = self._functions.pop((tenant, name), None)
        await self._retire(tenant, name, old)

    async def _retire(self, tenant: str, name: str, old: Entry | None) -> None:
        """Waits until no replica serves the old entry, and deletes a parent copied for it."""
        if self._leases is not None:
            await asyncio.sleep(LEASE_SECONDS)
        parent = self._registry.lookup(tenant, _parent_of(old))
        if parent is None or parent.name == _parent_of(self._functions.get((tenant, name))):
            return
        if parent.name.startswith(f"{_COPIED_PARENT}{name}/"):
            with contextlib.suppress(ConflictError, NotFoundError):  # Another was quicker.
                await self._registry.in_turn(
                    parent, lambda: self._registry.end(parent, "was deleted"), needs_variables=False
                )


def _parent_of(entry: Entry | None) -> str:
    return entry.model.parent if entry and isinstance(entry.model, PublishedFunction) else ""


def _without_folders(message: str, sources: list[str]) -> str:
    """Clients see why a model failed, but not where the server keeps it."""
    for source in sources:
        for folder in (Path(source).resolve().parent, Path(source).parent):
            if len(str(folder)) > 1:
                message = message.replace(f"{folder}/", "")
    # The cause of a failed download can name the hub's cache, or a proxy with its password.
    message = re.sub(r"(cannot download \S+): .*", r"\1", message, flags=re.DOTALL)
    return re.sub(r"(?<![\w:/.])/(?:[^\s/]+/)+", "", message)
