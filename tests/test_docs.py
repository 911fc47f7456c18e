import re
import sys
from types import ModuleType

import pytest

import graphc as gx
from tests.snippets import PAGES, ROOT, snippets


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    module = ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(tmp_path)
    for code in snippets(page):
        exec(compile(code, page, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    code = re.findall(r"`([^`\n]+)`", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"))
    listed = set(re.findall(r"\w+", " ".join(code)))
    names = {
        x
        for module in (gx, gx.nn, gx.nn.losses, gx.random, gx.stats, gx.linalg, gx.testing)
        for x in module.__all__
    }
    for kind in (gx.Composition, gx.Value, gx.Ragged, gx.History, gx.nn.Layer):
        names |= {name for name in dir(kind) if not name.startswith("_")}
    assert names - listed == set()
