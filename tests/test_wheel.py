"""The package as pip builds it from a git URL and installs it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import triptych
from support import archive
from support.interface import RELEASED

SCRIPT = Path(__file__).with_name("typed_script.py")
NOT_SHIPPED = ("benchmarks", "scripts", "testbed", "tests")
IMPORTS = """
import sys, triptych, triptych.cli
assert "torch" not in sys.modules
sys.modules.update(dict.fromkeys(["gguf", "msgpack", "google.protobuf"]))  # ComfyUI alone has none of these
assert triptych.combine("sd3").encode("a \\u72d0").cond.shape == (1, 77, 4096)
triptych.combine("raw", triptych.load(sys.argv[1])).encode("a fox")
assert not {"transformers", "comfy", "jax", "ray"} & set(sys.modules)
"""
# No public signature has a type of these packages, and mypy would take minutes to read them.
MYPY_SETTINGS = """
[mypy]
[mypy-transformers.*,ray.*,matplotlib.*,huggingface_hub.*,pyarrow.*,sympy.*,triton.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


def run(*arguments, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}  # it may name the clone
    done = subprocess.run(arguments, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def url_of(source):
    """Commit the folder and return its git URL. Without git, as is usual on Windows, pip is given the folder."""
    if not shutil.which("git"):
        return source.as_uri()
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *step, cwd=source)
    return f"git+{source.as_uri()}"


class Installed:
    """A new environment with the wheel, which borrows this one's dependencies but not its editable install."""

    def __init__(self, folder):
        self.files = archive.names((".gitignore",))
        source = archive.unpack(folder / "source", (".gitignore",))
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", url_of(source), cwd=folder)
        shutil.rmtree(source, ignore_errors=True)
        venv.create(folder / "env")
        scheme = "venv" if sys.version_info >= (3, 11) else sysconfig.get_default_scheme()
        paths = sysconfig.get_paths(scheme, {"base": folder / "env"})
        self.wheel, self.packages = next(folder.glob("*.whl")), Path(paths["purelib"])
        self.python, self.command = (Path(paths["scripts"], name) for name in ("python", "triptych"))
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"), "utf-8")
        options = ["--no-deps", "--ignore-installed", "--no-compile"]
        run(self.python, "-m", "pip", "install", *options, self.wheel, cwd=folder)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("wheel"))


def test_the_wheel_has_all_source_and_data(installed):
    """If this fails for a new folder, add it to `packages` in pyproject.toml."""
    source = {name for name in installed.files if name.endswith(".py") and name.split("/")[0] not in NOT_SHIPPED}
    folders = {Path(name).parts[0] for name in source if "/" in name}
    data = {name for name in installed.files if Path(name).parts[0] in folders}
    assert {"bulk/job.py", "host/ui/routes.py"} <= source and "tokenizers/data/spiece.model" in data
    with zipfile.ZipFile(installed.wheel) as wheel:
        held = {name.removeprefix("triptych/") for name in wheel.namelist() if ".dist-info/" not in name}
    assert held == {*source, *data, "py.typed"}


def test_the_wheel_and_the_command_have_the_packages_version(installed, tmp_path):
    assert installed.wheel.name.split("-")[1] == triptych.__version__
    assert run(installed.command, "--version", cwd=tmp_path).split() == ["triptych", triptych.__version__]


def test_it_runs_and_imports_only_what_it_needs(installed, tiny, tmp_path):
    where = run(installed.python, "-c", "import triptych; print(ascii(triptych.__file__))", cwd=tmp_path)
    assert where.strip() == ascii(str(installed.packages / "triptych" / "__init__.py"))
    run(installed.python, "-c", IMPORTS, tiny.folder("clip"), cwd=tmp_path)  # with CLIP's vocabulary
    assert "cond: [1, 3, 512]" in run(installed.command, "encode", "Hello world", cwd=tmp_path)  # and with T5's


def test_a_script_with_every_public_name_runs_and_passes_strict_mypy(installed, tiny, store, tmp_path):
    assert [name for name in triptych.__all__ if name not in SCRIPT.read_text("utf-8")] == []
    shutil.copy(SCRIPT, tmp_path)
    said = run(installed.python, SCRIPT.name, tiny.folder("clip"), RELEASED / "sets/clip", cwd=tmp_path)
    assert "<Conditioning for raw" in said
    (tmp_path / "mypy.ini").write_text(MYPY_SETTINGS, "utf-8")
    options = ["--strict", "--cache-dir", store.base / "mypy"]
    assert "Success" in run(installed.python, "-m", "mypy", *options, SCRIPT.name, cwd=tmp_path)
