"""The manual's examples run as pasted, its links lead somewhere, and it names every parameter and limit."""

import ast
import dataclasses
import pkgutil
import re
import subprocess
import sys

import pytest

from flowtick.options import Limits
from flowtick.protocol.parameters import FIELDS
from tests.support.services import ROOT
from tools import python_reference

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
@pytest.mark.slow
def test_a_pages_examples_run_in_order_with_nothing_supplied(page, tmp_path):
    script = "\n".join(EXAMPLE.findall(page.read_text()))
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-4000:]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_walk_through_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.(?:py|proto)|[\w/]+/)`", (ROOT / "docs/architecture.md").read_text())
    folders = ("protos", "gateway", "encoder_svc", "denoise_svc", "flowtick", "tests", "tools")
    paths = [
        f"/{path.relative_to(ROOT)}" for folder in folders for path in [ROOT / folder, *(ROOT / folder).rglob("*")]
    ]
    assert named and [name for name in named if not any(path.endswith("/" + name.rstrip("/")) for path in paths)] == []


def test_every_parameter_and_limit_is_described():
    api, deployment = ((ROOT / f"docs/{name}.md").read_text() for name in ("api", "deployment"))
    assert [name for name in FIELDS if f"`{name.removeprefix('negative_')}`" not in api] == []
    assert [field.name for field in dataclasses.fields(Limits) if field.name.replace("_", "-") not in deployment] == []


def test_the_python_reference_is_current():
    assert python_reference.PAGE.read_text() == python_reference.page(), "run: python -m tools.python_reference"


def test_each_message_under_troubleshooting_is_one_that_the_source_has():
    quoted = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    strings = []
    for package in ("flowtick", "gateway", "encoder_svc", "denoise_svc"):
        for path in (ROOT / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            strings += [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    assert len(quoted) > 20 and [words for words in quoted if not any(words in string for string in strings)] == []


@pytest.mark.parametrize(
    "path",
    [
        "flowtick.models.qwen_image:TEMPLATE",
        "examples.custom_pipeline:ColourPipeline",
        "flowtick.checkpoint:DEMO",
        "flowtick.compat.verl_omni.server:RolloutServer",
        *(f"flowtick.errors:{name}" for name in ("invalid", "quote")),
        *(f"flowtick.pipeline:{name}" for name in ("DenoiserHalf", "EncoderHalf", "Job", "State")),
        *(f"flowtick.training:{name}" for name in ("Batch", "collate", "drift", "log_prob", "velocity")),
    ],
)
def test_what_a_released_manual_showed_can_still_be_imported(path):
    assert pkgutil.resolve_name(path)
