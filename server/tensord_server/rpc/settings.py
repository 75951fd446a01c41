"""What the operator chose."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    http_port: int
    data: Path
    # It may hold a password.
    store: str | None = field(repr=False)
    device: str
    models: Path | None
    # By name, a path or an hf:// reference.
    model: dict[str, str]
    max_memory: int
    max_tenant_memory: int | None
    max_sessions: int
    max_tenant_sessions: int | None
    max_queued: int
    max_step_work: float
    max_compile_seconds: float
    cache_entries: int
    cpus: int
    token_file: Path | None
    no_auth: bool
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
