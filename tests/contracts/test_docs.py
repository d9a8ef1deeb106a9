"""Every block of the manual that is marked `python` runs, a page at a time."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    *(pytest.param(page, marks=pytest.mark.slow) for page in sorted(ROOT.glob("docs/*.md"))),
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    text, module = page.read_text(), types.ModuleType("example")
    for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", re.sub(r"(?s)```.*?```", "", text)):
        assert (page.parent / target).exists(), f"{page.name} links to {target}"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setitem(sys.modules, "example", module)
    for block in re.findall(r"(?ms)^```python\n(.*?)^```", text):
        exec(compile(block, page.name, "exec"), module.__dict__)
