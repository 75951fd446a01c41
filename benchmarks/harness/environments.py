"""Each peer's virtual environment, built on first use in the user's cache folder."""

import hashlib
import logging
import subprocess
import sys
from pathlib import Path

import platformdirs

REQUIREMENTS = Path(__file__).parents[1] / "requirements"
PEERS = sorted(path.stem for path in REQUIREMENTS.glob("*.txt"))
PEER_PYTHON = "3.11"  # What the requirements were resolved for.

log = logging.getLogger(__name__)


def python_for(contender: str) -> Path:
    """The interpreter that can import this contender."""
    if contender not in PEERS:
        return Path(sys.executable)
    requirements = REQUIREMENTS / f"{contender}.txt"
    digest = hashlib.sha256(requirements.read_bytes()).hexdigest()[:12]
    home = platformdirs.user_cache_path("tensord-benchmarks") / f"{contender}-{digest}"
    python, ready = home / "bin/python", home / ".ready"
    if not (ready.exists() and python.exists()):
        log.info("installing %s in %s", contender, home)
        _uv("venv", "--clear", "--no-project", "--python", PEER_PYTHON, home)
        _uv("pip", "sync", "--compile-bytecode", "--python", python, requirements)
        ready.touch()
    return python


def _uv(*arguments: str | Path) -> None:
    subprocess.run([Path(sys.executable).with_name("uv"), "--quiet", *arguments], check=True)
