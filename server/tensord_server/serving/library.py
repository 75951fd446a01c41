"""Which models are served: the operator's files, and each tenant's published functions.

A call is bound to a model when it arrives, so replacing or dropping one here fails no call.
"""

import asyncio
import collections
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
from tensord_server.engine.engine import Engine, Runnable
from tensord_server.models import files
from tensord_server.serving.files import FileModel
from tensord_server.serving.model import Model
from tensord_server.serving.published import PublishedFunction
from tensord_server.sessions.registry import Registry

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
        # One change at a time, so that the last one asked for is the one that stands.
        self._changing = asyncio.Lock()
        self.counters: collections.Counter[str] = collections.Counter()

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
            try:
                await self.load(name)
            except Error as error:
                _log.error("%r", error.message)
        for (tenant, name), data in self._store.reader.functions().items():
            entry = self._functions[tenant, name] = Entry(name)
            try:
                if data is None:
                    raise InvalidArgumentError("its stored form is damaged; publish it again")
                entry.model = self._function(tenant, pb.PublishRequest.FromString(data))
            except Error as error:
                entry.error = error.message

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
                entry.error = _without_folders(str(error), sources)
                raise FailedPreconditionError(
                    f"model {name!r} failed to load: {entry.error}"
                ) from None
            entry.model, entry.error = FileModel(name, loaded, self._engine, self.counters), ""
            _log.info("loaded the model %r", name)

    def _read(self, source: str) -> files.Loaded:
        return files.load(files.resolve(source), self._threads)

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
                parent = self._registry.find(tenant, request.parent)
                if not parent.name:
                    copy = f"{_COPIED_PARENT}{name}/{secrets.token_hex(4)}"
                    parent = await self._registry.open(tenant, copy, parent.id, False, None, "")
                function.parent = request.parent = parent.name
            await self._store.set_function(tenant, name, request.SerializeToString())
            old, self._functions[tenant, name] = (
                self._functions.get((tenant, name)),
                Entry(name, function),
            )
            await self._drop_copied_parent(tenant, old, unless=function.parent)

    async def withdraw(self, tenant: str, name: str) -> None:
        async with self._changing:
            await self._store.set_function(tenant, name, None)
            await self._drop_copied_parent(tenant, self._functions.pop((tenant, name), None))

    async def _drop_copied_parent(self, tenant: str, old: Entry | None, unless: str = "") -> None:
        if (
            old is None
            or not isinstance(old.model, PublishedFunction)
            or old.model.parent == unless
        ):
            return
        parent = self._registry.lookup(tenant, old.model.parent)
        if parent is not None and parent.name.startswith(f"{_COPIED_PARENT}{old.name}/"):
            await self._registry.in_turn(
                parent, lambda: self._registry.end(parent, "was deleted"), needs_variables=False
            )


def _without_folders(message: str, sources: list[str]) -> str:
    """Clients see why a model failed, but not where the server keeps it."""
    for source in sources:
        for folder in (Path(source).resolve().parent, Path(source).parent):
            if len(str(folder)) > 1:
                message = message.replace(f"{folder}/", "")
    return message
