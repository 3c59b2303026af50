"""Set up .venv and run the tests: python scripts/test.py [PYTEST ARGUMENTS]."""

import subprocess
import sys

from environment import ROOT, prepare

command = [prepare("test"), "-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"]
sys.exit(subprocess.call([*command, *sys.argv[1:]], cwd=ROOT))
