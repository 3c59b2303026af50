"""Set up .venv and run the quick start: python scripts/quickstart.py [FILE.h5mu]."""

import subprocess
import sys

from environment import prepare

sys.exit(subprocess.call([prepare(), "-m", "mufacet", *sys.argv[1:]]))
