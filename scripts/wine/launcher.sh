#!/usr/bin/env bash
# Starts the Windows Python in the folder that has this file's name and ends in .env. Linux's files are on its drive Z:.
# Its standard streams must be pipes or files.
self=$(realpath "$0")
export WINEPREFIX="${self%/*}/prefix" WINEDEBUG=-all WINEPATH="Z:$self.env/Library/bin"
export COMFYUI_PYTHON="Z:${self%/*}/comfy-python.env/python.exe"
export LC_ALL=C.UTF-8        # which gives Windows the code page 1252
export KMP_AFFINITY=disabled # Intel's OpenMP must not ask Wine about NUMA
# Use Microsoft's own C runtime, which comes with that Python, and start no debugger after a crash.
runtime=ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1,vcomp140,concrt140
export WINEDLLOVERRIDES="$runtime=n,b;winedbg.exe=d"
unset PYTHONDONTWRITEBYTECODE # the packages were installed without bytecode, and are slow to compile
if [ "${HF_HUB_ETAG_TIMEOUT:-0}" -gt 2000000 ]; then
  export HF_HUB_ETAG_TIMEOUT=2000000 # seconds; Windows' sockets take no longer limit
fi
exec wine "$self.env/python.exe" "$@"
