#!/usr/bin/env bash
# Run the tests on Windows' own builds of Python and torch, under Wine. docs/development.md says what that can show.
#
#   scripts/wine.sh [PYTEST ARGS]
#
# It needs x86-64 Debian, micromamba, and root if Wine is not installed yet. All else goes into TRIPTYCH_WINE, and is
# reused. There, `python` starts Windows' Python with Triptych, and `comfy-python` the one with ComfyUI's requirements.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$(realpath -m "${TRIPTYCH_WINE:-$HOME/.cache/triptych-wine}")
export WINEPREFIX="$folder/prefix" WINEDEBUG=-all

set_up_wine() {
  if ! command -v wine >/dev/null || ! command -v x86_64-w64-mingw32-gcc >/dev/null; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32
  fi
  rm -rf "$WINEPREFIX" "$folder"/{uv,python.env,comfy-python.env,packages.stamp}
  python3 -m pip install --quiet --root-user-action ignore --target "$folder/uv" uv
  wine winecfg -v win10
  x86_64-w64-mingw32-gcc -shared scripts/wine/bcryptprimitives.c -ladvapi32 \
    -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
  for name in comfy comfy-forks comfy-packs llama-src trainers; do # the tests look for these in the home folder
    ln -s "$HOME/$name" "$WINEPREFIX/drive_c/users/$(id -un)/$name"
  done
  for name in python comfy-python; do
    micromamba create -y -q -p "$folder/$name.env" --platform win-64 -c conda-forge python=3.12
    cp scripts/wine/sitecustomize.py "$folder/$name.env/Lib/site-packages"
    cp scripts/wine/launcher.sh "$folder/$name"
  done
}

install_into() {
  "$folder/uv/bin/uv" pip install --quiet --target "$folder/$1.env/Lib/site-packages" \
    --python-platform windows --python-version 3.12 torch==2.14.1 "${@:2}"
}

install_packages() {
  install_into python -r pyproject.toml --extra dev pip setuptools
  "$folder/python" -m pip install -qq --no-deps --no-build-isolation --editable .
  if [ -n "$comfy_requirements" ]; then
    install_into comfy-python -r requirements.txt -r <(echo "$comfy_requirements")
  fi
}

# Run a step, unless it has already run with the same inputs.
unless_done() {
  local stamp="$folder/$1.stamp" step=$2 inputs=$3
  if [ ! -f "$stamp" ] || [ "$(cat "$stamp")" != "$inputs" ]; then
    echo "Setting up $1 in $folder. The first time, this takes a few minutes."
    rm -f "$stamp"
    "$step"
    echo "$inputs" >"$stamp"
  fi
}

main() {
  # Those of the newest ComfyUI and of the packs beside it. The templates are gigabytes of pictures.
  shopt -s nullglob
  newest=$(printf '%s\n' "$HOME"/comfy/*/requirements.txt | sort -V | tail -n 1)
  comfy_requirements=${newest:+$(sed /workflow-templates/d "$newest" "$HOME"/comfy-packs/*/requirements.txt)}
  mkdir -p "$folder"
  unless_done wine set_up_wine "$(cat scripts/wine.sh scripts/wine/*.* | sha256sum)"
  unless_done packages install_packages "$PWD $(cat pyproject.toml requirements*.txt - <<<"$comfy_requirements" | sha256sum)"
  unset COMFYUI_PATH COMFYUI_FORKS COMFYUI_PACKS CHROMIUM TRIPTYCH_FLAX_PYTHON # these would name Linux's programs
  COMFYUI_PYTHON="Z:$folder/comfy-python.env/python.exe" "$folder/python" -m pytest "$@"
}

main "$@" </dev/null 2>&1 | cat # under Wine, Python's standard streams must be pipes or files
