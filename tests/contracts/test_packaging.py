"""The package's layers, and the ways to install it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "gpjax_lite"

# Each may import those before it, and no other.
LAYERS = [
    "_typing",
    "runtime",
    "data",
    "linalg",
    "parameters",
    "model",
    "metrics",
    "inference",
    "gp",
    "fitting",
    "batch",
    "analysis",
    "acquisition",
    "storage",
    "plot",
    "sklearn",
    "optuna",
    "examples",
]
# The modules and folders of `inference` that each hold a family of methods.
METHODS = {
    "vecchia",
    "exact",
    "inducing",
    "kronecker",
    "laplace",
    "matrix_free",
    "random_features",
    "state_space",
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down_and_leave_jax_internals_alone():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for package, *names in imports(path):
            assert not (package.startswith("jax") and any(n.startswith("_") for n in names)), path
            if package == "gpjax_lite" and layer != "examples":
                assert names[0] in LAYERS[: LAYERS.index(layer) + 1], f"{path} imports {names}"


def test_no_inference_method_imports_another():
    found = set()
    for path in (PACKAGE / "inference").rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[1].removesuffix(".py")
        used = {names[2] for names in imports(path) if names[:2] == ["gpjax_lite", "inference"]}
        found |= {(own, other) for other in used & METHODS - {own}}
    # With Gaussian noise, Laplace's approximation is exact, and it hands over. A large
    # `Iterative` fit begins with `Vecchia`.
    assert found <= {("laplace", "exact"), ("matrix_free", "vecchia")}
    assert METHODS.issubset(path.stem for path in (PACKAGE / "inference").iterdir())


def test_only_the_type_aliases_use_any():
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "_typing.py"})
        for node in ast.walk(ast.parse(path.read_text()))
        if "Any" in (getattr(node, "id", None), getattr(node, "attr", None))
    ]
    assert not found, found


def test_the_package_and_its_tests_do_without_the_benchmarks():
    for path in (*PACKAGE.rglob("*.py"), *(ROOT / "tests").rglob("*.py")):
        assert "bench" not in {names[0] for names in imports(path)}, path


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works_outside_the_checkout(source, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    elif not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    requirement = next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path, requirement], check=True)
    script = f"""
import gpjax_lite as gpl, gpjax_lite.examples
assert gpl.__file__.startswith({str(tmp_path)!r})
assert gpl.GP(gpl.RBF()).log_marginal_likelihood(*gpl.examples.mauna_loa()) < 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "gpjax_lite" / "py.typed").exists()
