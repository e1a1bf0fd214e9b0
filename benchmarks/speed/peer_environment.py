"""The virtual environment of the peer libraries. NannyML needs Python 3.12 and older dependencies."""

import os
import subprocess
import sys
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]

_ENVIRONMENT_DIRECTORY = PROJECT_ROOT / ".venv-bench"
_REQUIREMENTS_PATH = Path(__file__).with_name("peers.txt")


def ensure_peer_interpreter() -> Path:
    """Return the environment's interpreter, after installing the peers if peers.txt has changed.

    Run it in ``PROJECT_ROOT``, so that it can import ``benchmarks``.
    """
    interpreter = _ENVIRONMENT_DIRECTORY / "bin" / "python"
    installed_path = _ENVIRONMENT_DIRECTORY / "peers.txt"
    requirements = _REQUIREMENTS_PATH.read_text()
    if not installed_path.exists() or installed_path.read_text() != requirements:
        print(f"Installing the peers into {_ENVIRONMENT_DIRECTORY}", file=sys.stderr)
        base_interpreter = os.environ.get("PEER_PYTHON", "python3.12")
        subprocess.run([base_interpreter, "-m", "venv", "--clear", _ENVIRONMENT_DIRECTORY], check=True)
        subprocess.run([interpreter, "-m", "pip", "install", "--quiet", "-r", _REQUIREMENTS_PATH], check=True)
        installed_path.write_text(requirements)
    return interpreter


def select_interpreter(peer: str) -> Path:
    """Return the interpreter for ``peer``. The River loop is interpreter-bound, so it uses streamdrift's."""
    return Path(sys.executable) if peer == "river" else ensure_peer_interpreter()


if __name__ == "__main__":
    print(ensure_peer_interpreter())
