"""What the Comfy registry and a new user get: the package's files, the manual's links and the examples' downloads."""

import ast
import json
import re
from urllib.parse import unquote

import pytest

from comfy_host import ROOT
from support import archive

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md"), *ROOT.glob("web/docs/*.md")]


def packaged_sources():
    return [ROOT / name for name in archive.names() if name.endswith(".py")]


def test_the_registrys_package_starts_no_program_and_evaluates_no_text():
    assert ROOT / "nodes/registry.py" in packaged_sources()
    for path in packaged_sources():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call):
                assert ast.unparse(node.func) not in ("eval", "exec", "os.system", "os.popen"), path
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert not re.search(r"\b(subprocess|pip)\b", ast.unparse(node)), path


@pytest.mark.parametrize(
    "text", ["os.environ", ".bind(", "sqlite3", "ctypes", "base64", "import pickle", "torch.load("]
)
def test_the_request_for_review_names_each_place_that_a_scan_may_flag(text):
    rows = [line for line in (ROOT / "docs/publishing.md").read_text("utf-8").splitlines() if line.startswith("|")]
    named = {name for row in rows if text in row.split("|")[1] for name in re.findall(r"`([\w/]+\.py)`", row)}
    found = {path.relative_to(ROOT).as_posix() for path in packaged_sources() if text in path.read_text("utf-8")}
    assert found == named


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text("utf-8")):
        file, _, anchor = unquote(link).partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_pages_that_the_source_names_exist():
    sources = [*packaged_sources(), *ROOT.glob("cli/*.py"), *ROOT.glob("scripts/*.*"), ROOT / "pyproject.toml"]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))}
    assert "docs/targets.md" in named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_node_is_in_the_table_of_nodes():
    table = (ROOT / "docs/nodes.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("web/docs/*.md") if f"/{page.name})" not in table] == []


@pytest.mark.parametrize("example", sorted(ROOT.glob("example_workflows/*.json")), ids=lambda path: path.stem)
def test_an_example_offers_every_file_that_it_names(example):
    nodes = json.loads(example.read_text("utf-8"))["nodes"]
    values = [str(value) for node in nodes for value in node.get("widgets_values", ())]
    named = {value.split(":")[-1] for value in values if value.endswith((".safetensors", ".gguf"))}
    offered = set()
    for node in nodes:
        for model in node["properties"].get("models", ()):
            assert model["name"] in node["widgets_values"]  # or the page ignores it
            assert model["url"].startswith("https://huggingface.co/") and model["url"].endswith("/" + model["name"])
            assert model["directory"] in ("text_encoders", "checkpoints", "diffusion_models", "vae")
            offered.add(model["name"])
    assert offered == named != set()
