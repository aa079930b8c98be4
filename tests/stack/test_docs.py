"""The manual's examples run, its links lead somewhere, and it names every parameter and limit."""

import dataclasses
import re

import pytest

import flowtick
from flowtick.options import Limits
from flowtick.parameters import FIELDS
from tests.support.services import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"flowtick": flowtick, "client": client}
    for example in EXAMPLE.findall(page.read_text()):
        exec(compile(example, page.name, "exec"), scope)
    assert not client.status().asleep and not client.status().adapters


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_parameter_and_limit_is_described():
    api, deployment = ((ROOT / f"docs/{name}.md").read_text() for name in ("api", "deployment"))
    assert [name for name in FIELDS if f"`{name.removeprefix('negative_')}`" not in api] == []
    assert [field.name for field in dataclasses.fields(Limits) if field.name.replace("_", "-") not in deployment] == []
