"""Set up .venv with mufacet in it, using only the standard library: python scripts/environment.py [GROUP ...]."""

import os
import subprocess
import sys
import venv
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"mufacet needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")

import tomllib

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# The release that the tests and the published figures ran on.
TORCH = "torch==2.13.0"


def prepare(*groups: str) -> Path:
    """Install the project and these dependency groups of pyproject.toml, unless already done, and give the Python."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    extras = [TORCH, *(requirement for group in groups for requirement in settings["dependency-groups"][group])]
    wanted = {*settings["project"]["dependencies"], *extras}
    record = VENV / "installed.txt"
    installed = set(record.read_text().splitlines()) if record.exists() else set()
    if not wanted <= installed:
        print(f"Installing into {VENV}; the first time takes a few minutes.", flush=True)
        if not installed:
            venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
        if status := subprocess.call([PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "-e", ROOT, *extras]):
            sys.exit(status)
        record.write_text("\n".join(sorted(installed | wanted)))
    return PYTHON


if __name__ == "__main__":
    prepare(*sys.argv[1:])
