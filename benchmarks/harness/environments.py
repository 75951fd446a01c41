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


def peer_of(contender: str) -> str | None:
    name = contender.partition("_")[0]
    return name if name in PEERS else None


def python_for(contender: str) -> Path:
    """The interpreter that can import this contender."""
    if not (peer := peer_of(contender)):
        return Path(sys.executable)
    requirements = REQUIREMENTS / f"{peer}.txt"
    digest = hashlib.sha256(requirements.read_bytes()).hexdigest()[:12]
    home = platformdirs.user_cache_path("tensord-benchmarks") / f"{peer}-{digest}"
    python, ready = home / "bin/python", home / ".ready"
    if not (ready.exists() and python.exists()):
        log.info("installing %s in %s", peer, home)
        _uv("venv", "--clear", "--seed", "--no-project", "--python", PEER_PYTHON, home)
        if "\ntorch==" in requirements.read_text():
            # Which build of PyTorch suits a machine is said in pip's settings, which uv ignores.
            subprocess.run([python, "-m", "pip", "install", "-qq", "-r", requirements], check=True)
        else:
            _uv("pip", "sync", "--compile-bytecode", "--python", python, requirements)
        ready.touch()
    return python


def _uv(*arguments: str | Path) -> None:
    subprocess.run([Path(sys.executable).with_name("uv"), "--quiet", *arguments], check=True)
