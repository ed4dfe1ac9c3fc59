#!/usr/bin/env bash
# Run the tests on Windows' own builds of Python and torch, under Wine. docs/development.md says what that can show.
#
#   scripts/wine.sh [PYTEST ARGS]
#
# It needs x86-64 Debian, micromamba, and root if Wine is not installed yet. All else goes into TRIPTYCH_WINE, and is
# reused. There, `python` starts Windows' Python with Triptych, and `comfy-python` the one with ComfyUI's requirements.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/.."
folder=$(realpath -m "${TRIPTYCH_WINE:-$HOME/.cache/triptych-wine}")
comfy_list=$(printf '%s\n' "$HOME"/comfy/*/requirements.txt | sort -V | tail -n 1) # the newest ComfyUI's, if any
pack_lists=("$HOME"/comfy-packs/*/requirements.txt)
export WINEPREFIX="$folder/prefix" WINEDEBUG=-all

install_wine() {
  if ! command -v micromamba >/dev/null; then
    echo "Install micromamba first. It fetches Windows' Python from conda-forge."
    exit 1
  fi
  if ! command -v wine >/dev/null || ! command -v x86_64-w64-mingw32-gcc >/dev/null; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32
  fi
}

set_up_pythons() {
  rm -rf "$folder"/{prefix,uv,python.env,comfy-python.env,packages.stamp}
  python3 -m pip install -qq --target "$folder/uv" uv
  wine winecfg -v win10
  x86_64-w64-mingw32-gcc -shared scripts/wine/bcryptprimitives.c -ladvapi32 \
    -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
  for name in comfy comfy-forks comfy-packs llama-src trainers; do # the tests look for these in the home folder
    ln -s "$HOME/$name" "$WINEPREFIX/drive_c/users/$(id -un)/$name"
  done
  # Without this file, Ray asks the clouds' metadata servers where it runs, even with its usage statistics off.
  echo '{}' >"$WINEPREFIX/drive_c/users/$(id -un)/ray_bootstrap_config.yaml"
  for name in python comfy-python; do
    micromamba create -y -q -p "$folder/$name.env" --platform win-64 -c conda-forge python=3.12
    cp scripts/wine/wine_gaps.py "$folder/$name.env/Lib/site-packages"
    # The tests' portable build reads only the first of these files, and the wheel's environment only the second.
    echo 'import wine_gaps' | tee "$folder/$name.env/Lib/site-packages/"{wine_gaps.pth,sitecustomize.py} >/dev/null
    cp scripts/wine/launcher.sh "$folder/$name"
  done
}

install_into() {
  "$folder/uv/bin/uv" pip install --quiet --target "$folder/$1.env/Lib/site-packages" \
    --python-platform windows --python-version 3.12 torch==2.14.1 "${@:2}"
}

set_up_packages() {
  install_into python -r pyproject.toml --extra dev pip setuptools
  "$folder/python" -m pip install -qq --no-deps --no-build-isolation --editable .
  if [ -n "$comfy_list" ]; then
    install_into comfy-python -r requirements.txt -r <(grep -v workflow-templates "$comfy_list") # large, and unused
    for list in "${pack_lists[@]}"; do
      install_into comfy-python -r "$list" || echo "$list could not be installed, so that pack's tests may fail."
    done
    if [ -d "$HOME/comfy-packs/ComfyUI_smZNodes" ]; then # it has no list, and would call pip, which this Python lacks
      install_into comfy-python lark compel
    fi
  fi
}

# set_up STEP FILE... runs set_up_STEP, unless it last ran with the same files.
set_up() {
  local stamp="$folder/$1.stamp"
  if ! sha256sum "${@:2}" | cmp -s - "$stamp"; then
    echo "Setting up the $1 in $folder."
    rm -f "$stamp"
    "set_up_$1"
    sha256sum "${@:2}" >"$stamp"
  fi
}

main() {
  install_wine
  mkdir -p "$folder"
  set_up pythons scripts/wine.sh scripts/wine/*.*
  # With the checkout's own path, since Triptych is installed as a link to it.
  set_up packages "$PWD/pyproject.toml" requirements*.txt ${comfy_list:+"$comfy_list"} "${pack_lists[@]}"
  unset COMFYUI_PATH COMFYUI_FORKS COMFYUI_PACKS CHROMIUM TRIPTYCH_FLAX_PYTHON # these would name Linux's paths
  "$folder/python" -P -m pytest "$@" # -P, or our folders would hide the folders of tests that have their names
}

main "$@" </dev/null 2>&1 | cat # under Wine, Python's standard streams must be pipes or files
