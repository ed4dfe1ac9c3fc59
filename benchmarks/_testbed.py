"""Import this first, to put the modules of ../testbed within reach."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "testbed"))
