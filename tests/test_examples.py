"""The Python examples of the manual and of the docstrings run, and help() shows every public name."""

import doctest
import inspect
import pydoc
import re
import shutil
import textwrap

import pytest
from conditioning.test_diffusers import build

import triptych
from comfy_host import ROOT
from support import interface
from support.oracles import t5_tokenizer
from support.store import lend
from triptych import cli

BLOCK = re.compile(r"^ *```(?:python|py)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]
# The files that examples may name, with their keys in support/shallow.py.
ENCODERS = {"clip_l": "l", "finetune": "l_other", "clip_g": "g", "t5xxl_fp16": "t5"}
CLASSES = [value for name in triptych.__all__ if inspect.isclass(value := getattr(triptych, name))]
MEMBERS = [f"{kind.__name__}.{name}" for kind in CLASSES for name in vars(kind) if not name.startswith("_")]
NEWER_CALLS = ("Encoder.at_layer", "Encoder.blend", "Conditioning.load")


def documented(name):
    kind, _, member = name.partition(".")
    return getattr(getattr(triptych, kind), member) if member else getattr(triptych, kind)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, shallow):
    """A user's folder, with files of random weights."""
    folder = tmp_path_factory.mktemp("examples")
    for name, key in ENCODERS.items():
        lend(shallow.path(key), folder / f"{name}.safetensors")
    shutil.copy(shallow.folder("loras") / shallow.lora(), folder / "style.safetensors")
    pipe = build("sd3")
    pipe.register_modules(tokenizer=t5_tokenizer(), tokenizer_2=t5_tokenizer(), tokenizer_3=t5_tokenizer())  # unused
    pipe.save_pretrained(folder / "stable-diffusion-3-medium")
    (folder / "captions.txt").write_text("a red fox\na grey wolf\n", "utf-8")
    options = ["--prompts", folder / "captions.txt", "--encoder", shallow.path("l"), "-o", folder / "encoded"]
    assert not cli.app(["encode", "--target", "sd15", *map(str, options)], standalone_mode=False)
    return folder


@pytest.fixture
def names(folder, monkeypatch):
    """What an example may use without defining it. The files that it writes are removed afterwards."""
    monkeypatch.chdir(folder)
    before = set(folder.iterdir())
    clip_l, clip_g, t5 = (triptych.load(f"{name}.safetensors") for name in ("clip_l", "clip_g", "t5xxl_fp16"))
    sd3 = triptych.combine("sd3", clip_l, clip_g, t5)
    yield {"triptych": triptych, "clip_l": clip_l, "clip_g": clip_g, "t5": t5, "sd3": sd3, "pipe": build("sd3")}
    for path in set(folder.iterdir()) - before:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, names):
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        above = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback shows the page's line
        exec(compile(above + textwrap.dedent(block[1]), str(page), "exec"), names)


@pytest.mark.parametrize(
    "name", sorted({"__doc__", *triptych.__all__, *interface.CALLS, *interface.LATER_CALLS, *NEWER_CALLS})
)
def test_a_public_name_has_an_example_that_gives_what_it_shows(name, names):
    text = triptych.__doc__ if name == "__doc__" else documented(name).__doc__
    examples = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    failed, tried = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(examples)
    assert tried and not failed


def test_every_method_and_property_has_a_docstring():
    described = [name for name in MEMBERS if name.split(".")[1] not in documented(name.split(".")[0]).__annotations__]
    assert "Encoder.vocabulary" in described
    assert [name for name in described if not documented(name).__doc__] == []


def test_help_shows_every_public_name():
    shown = pydoc.plain(pydoc.render_doc(triptych))
    assert [name for name in triptych.__all__ if not re.search(rf"^    (class )?{name}\(", shown, re.MULTILINE)] == []
    assert triptych.__version__ in shown and set(triptych.__all__) <= set(dir(triptych))


def test_reprs_are_short(names):
    clip_l, sd3 = names["clip_l"], names["sd3"]
    changed = clip_l.lora("style.safetensors").blend(clip_l).at_layer(-2)
    results = sd3.encode("a (fox"), triptych.compare(clip_l, changed, "a fox"), triptych.EncodedSet("encoded")
    for value in (changed, sd3, triptych.combine("sd3"), *results):
        assert re.fullmatch(rf"<{type(value).__name__}\b.{{10,150}}>", repr(value))
