"""hosted_parity.py on the GPU, with ComfyUI's default memory settings. It takes the same arguments.

COMFY/.venv/bin/python benchmarks/gpu_parity.py COMFY FOLDER [KIND...] [--weights streamed]
"""

import sys
from pathlib import Path

import _testbed  # noqa: F401
import comfy_host

if __name__ == "__main__":
    arguments = sys.argv
    if len(arguments) < 3:
        sys.exit(__doc__)
    comfy, folder = (Path(name).resolve() for name in arguments[1:3])
    (folder / "custom_nodes").mkdir(parents=True, exist_ok=True)
    comfy_host.boot_on_gpu(comfy, folder)
    sys.argv = arguments
    import hosted_parity

    sys.exit(hosted_parity.main(booted=True))
