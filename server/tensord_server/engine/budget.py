"""The memory budget: the server's, and each tenant's part of it.

Counts change in finalizers, where no lock is safe to take. They rely on the GIL, which does not
switch threads within `+=` on an integer attribute.
"""

from collections.abc import Callable

from tensord.ir.errors import ResourceExhaustedError
from tensord_server.sizes import format_bytes

# Replies, handles and programs may pass a limit by this much and a sixteenth, since a tenant whose
# memory is full must still be able to read and delete.
_OVERDRAFT_BYTES = 64 << 20


class Budget:
    def __init__(self, limit: int, tenant_limit: int | None = None) -> None:
        self.limit, self.ceiling, self.used = limit, _ceiling(limit), 0
        self.tenant_limit = min(tenant_limit or limit, limit)
        self.tenants: dict[str, Memory] = {}
        # Asked to free this many bytes, of one tenant or of any, before anything is refused.
        self.on_shortage: Callable[[int, str | None], None] = lambda size, tenant: None

    def of(self, tenant: str) -> "Memory":
        if (memory := self.tenants.get(tenant)) is None:
            memory = self.tenants.setdefault(tenant, Memory(self, tenant, self.tenant_limit))
        return memory


class Memory:
    """One tenant's account. What it takes is taken from the server's budget too."""

    __slots__ = ("budget", "ceiling", "limit", "tenant", "used")

    def __init__(self, budget: Budget, tenant: str, limit: int) -> None:
        self.budget, self.tenant = budget, tenant
        self.limit, self.ceiling, self.used = limit, _ceiling(limit), 0

    def check(self, size: int, purpose: object) -> None:
        """Raises unless this much is free, or can be freed."""
        budget = self.budget
        if size and (self.used + size > self.limit or budget.used + size > budget.limit):
            if self.limit < budget.limit:
                self._make_room(self, size, purpose, self.tenant)
            self._make_room(budget, size, purpose, None)

    def _make_room(
        self, account: "Memory | Budget", size: int, purpose: object, tenant: str | None
    ) -> None:
        if size <= account.limit < account.used + size:
            self.budget.on_shortage(account.used + size - account.limit, tenant)
        if account.used + size > account.limit:
            free = format_bytes(max(account.limit - account.used, 0))
            owner = "server" if tenant is None else "tenant"
            raise ResourceExhaustedError(
                f"{purpose} needs {format_bytes(size)} of memory, "
                f"but {free} of the {owner}'s {format_bytes(account.limit)} is free"
            )

    @property
    def is_overdrawn(self) -> bool:
        return self.used > self.ceiling or self.budget.used > self.budget.ceiling

    def check_overdraft(self, purpose: str) -> None:
        """For what takes too little to be refused merely because tensors fill the budget."""
        if self.is_overdrawn:
            self.check(1, purpose)

    def charge(self, size: int) -> None:
        """Counts memory that is in use, or with a negative size, no longer is."""
        self.used += size
        self.budget.used += size

    def reserve(self, size: int, purpose: object) -> None:
        """Takes from the budget, or raises. Give it back with `release`."""
        self.check(size, purpose)
        self.charge(size)

    def release(self, size: int) -> None:
        self.charge(-size)


class Tally:
    """A part of a tenant's account that is also counted by itself."""

    __slots__ = ("_memory", "used")

    def __init__(self, memory: Memory) -> None:
        self._memory, self.used = memory, 0

    def charge(self, size: int) -> None:
        self.used += size
        self._memory.charge(size)


class Charge:
    """Counts against an account for as long as something refers to it."""

    __slots__ = ("_account", "_size")

    def __init__(self, account: Memory | Tally, size: int) -> None:
        self._account, self._size = account, size
        account.charge(size)

    def __del__(self) -> None:
        self._account.charge(-self._size)


def _ceiling(limit: int) -> int:
    return limit + limit // 16 + _OVERDRAFT_BYTES
