"""Running other programs."""

import subprocess
from pathlib import Path

from servers import environment

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None, **variables):
    """Runs a command to its end, with these added to its environment."""
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def output_of(*command, cwd=None, **variables):
    """What a command prints. It must succeed."""
    result = run(*command, cwd=cwd, **variables)
    assert result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    return result.stdout
