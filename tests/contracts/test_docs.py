"""Every block of the manual that is marked `python` runs, a page at a time."""

import doctest
import importlib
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


@pytest.mark.slow
def test_the_examples_in_docstrings_print_what_they_show():
    paths = [p for p in ROOT.glob("gpjax_lite/**/*.py") if ">>> " in p.read_text()]
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths)
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert results and all(result.attempted and not result.failed for result in results)
