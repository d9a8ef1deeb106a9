"""Every `python` block of the manual runs, and prints the `text` block that follows it.

With UPDATE_DOCS=1, the pages' outputs and pictures are replaced by those of this run.
"""

import contextlib
import doctest
import importlib
import io
import os
import re
import shutil
import sys
import types
from decimal import Decimal
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    *(pytest.param(page, marks=pytest.mark.slow) for page in sorted(ROOT.glob("docs/*.md"))),
]
EXAMPLE = re.compile(r"(?ms)^```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<shown>.*?)^```\n)?")
NUMBER = re.compile(r"(-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)")
# Spaces and rules follow the widths of the numbers, and rounding changes a search's length.
IGNORED = re.compile(r"\s|-{2,}|\(\d+ steps\)")
TOLERANCE = Decimal("0.01")
PICTURE_BYTES = 80_000


def agrees(shown, printed):
    """The same words, and numbers that differ by at most 1% or by one in the last decimal."""
    old, new = (NUMBER.split(IGNORED.sub(" ", text)) for text in (shown, printed))
    words = [["".join(piece.split()) for piece in pieces[::2]] for pieces in (old, new)]
    return words[0] == words[1] and all(map(is_close, old[1::2], new[1::2]))


def is_close(shown, printed):
    a, b = Decimal(shown), Decimal(printed)
    place = min(a.as_tuple().exponent, b.as_tuple().exponent)  # NumPy drops trailing zeros.
    return abs(a - b) <= max(TOLERANCE * abs(a), Decimal(10) ** place if place < 0 else 0)


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        ("mean 370.25", "mean 370.31", True),
        ("[0.1 2. ]", "[0.09 2.01]", True),
        ("[ 0.0 1.5]", "[-0.1  1.5]", True),
        ("converged (12 steps)\n---", "converged (15 steps)\n----", True),
        ("mean 370.25", "mean 380.25", False),
        ("mean 1.5", "std 1.5", False),
        ("1.5", "-1.5", False),
        ("1.5", "nan", False),
        ("1.5 2.5", "1.5", False),
        ("(3, 20)", "(4, 20)", False),
        ("1.5e-06", "2.5e-06", False),
        ("", "1.5", False),
    ],
)
def test_outputs_may_differ_only_by_rounding(shown, printed, expected):
    assert agrees(shown, printed) == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_print_what_they_show_and_links_resolve(page, tmp_path, monkeypatch):
    text, module, stale = page.read_text(), types.ModuleType("example"), []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setitem(sys.modules, "example", module)

    def run(example):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(example["code"], page.name, "exec"), module.__dict__)
        shown, printed = example["shown"] or "", re.sub(r"(?m) +$", "", output.getvalue())
        if agrees(shown, printed):
            return example[0]
        stale.append(f"{page.name} shows\n{shown}but its example prints\n{printed}")
        block = f"\n```text\n{printed}```\n" if printed else ""
        return f"```python\n{example['code']}```\n{block}"

    updated = EXAMPLE.sub(run, text)
    if os.environ.get("UPDATE_DOCS") == "1":
        page.write_text(updated)
        for picture in tmp_path.glob("*.png"):
            shutil.copy(picture, page.parent)
    else:
        assert not stale, "\n".join(stale)

    for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", re.sub(r"(?s)```.*?```", "", text)):
        assert (page.parent / target).exists(), f"{page.name} links to {target}"
        if target.endswith(".png") and page.parent != ROOT:
            assert (tmp_path / target).exists(), f"{page.name} does not draw {target}"
            assert (page.parent / target).stat().st_size < PICTURE_BYTES


@pytest.mark.slow
def test_the_examples_in_docstrings_print_what_they_show():
    paths = [p for p in ROOT.glob("gpjax_lite/**/*.py") if ">>> " in p.read_text()]
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths)
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert results and all(result.attempted and not result.failed for result in results)
