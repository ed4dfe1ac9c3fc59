"""Set up .venv if need be, then run Triptych, its tests or its checks.

python scripts/run.py encode "a red fox"     any `triptych` command
python scripts/run.py test [PYTEST ARGS]
python scripts/run.py check                  ruff, mypy and the import direction
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")


def run(program: str, *arguments: str, cwd: Path | str | None = None) -> None:
    status = subprocess.run([str(BIN / program), *arguments], cwd=cwd).returncode
    if status:
        sys.exit(status)


def set_up(extras: str) -> None:
    lists = ("pyproject.toml", "requirements.txt", "requirements-cli.txt")
    wanted = hashlib.sha256(b"".join((ROOT / name).read_bytes() for name in lists))
    marker = VENV / f"installed{extras}-{wanted.hexdigest()[:12]}"
    if marker.exists():
        return
    print(f"Installing into {VENV}. The first time, this takes a few minutes.", file=sys.stderr)
    if not any(BIN.glob("pip*")):
        venv.create(VENV, with_pip=True)
    run("python", "-m", "pip", "install", "--quiet", "--editable", f".{extras}", cwd=ROOT)
    marker.touch()


def check() -> None:
    run("ruff", "check", ".", cwd=ROOT)
    run("ruff", "format", "--check", ".", cwd=ROOT)
    # mypy and import-linter need the package in a folder of its own name.
    with tempfile.TemporaryDirectory() as folder:
        skipped = shutil.ignore_patterns(".*", "tests", "build", "benchmarks", "testbed", "scripts", "__pycache__")
        shutil.copytree(ROOT, Path(folder, "triptych"), ignore=skipped)
        shutil.copy(ROOT / "pyproject.toml", folder)
        for name in ("nodes", "tokenizers"):  # import-linter does not look into namespace folders
            Path(folder, "triptych", name, "__init__.py").touch()
        run("mypy", "-p", "triptych", "--cache-dir", str(ROOT / ".mypy_cache"), cwd=folder)
        run("lint-imports", "--no-cache", cwd=folder)


def main(arguments: list[str]) -> None:
    command = arguments[0] if arguments else "--help"
    set_up("[dev]" if command in ("test", "check") else "")
    if command == "test":
        run("pytest", *arguments[1:], cwd=ROOT)
    elif command == "check":
        check()
    else:
        run("triptych", command, *arguments[1:])


if __name__ == "__main__":
    main(sys.argv[1:])
