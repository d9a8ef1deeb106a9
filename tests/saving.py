"""Helpers for the tests of saved files."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

import gpjax_lite as gpl
from gpjax_lite.storage import load, save

FIXTURES = Path(__file__).with_name("fixtures")
X = np.random.default_rng(0).uniform(0, 5, (12, 2))
Y = np.where(np.arange(12) == 3, np.nan, np.sin(X).sum(1))
MODEL = gpl.GP(gpl.Matern52([1.1, 2.3]), likelihood=gpl.Gaussian(0.01))


def again(path, obj, **options):
    save(path, obj)
    return load(path, **options)


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for one, other in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert type(one) is type(other)
        if eqx.is_array(one):
            assert (one.dtype, one.shape) == (other.dtype, other.shape)
            assert np.asarray(one).tobytes() == np.asarray(other).tobytes()
        else:
            assert one == other


def edit(path, change):
    """Rewrite the manifest's text."""
    with zipfile.ZipFile(path) as file:
        entries = {name: file.read(name) for name in file.namelist()}
    entries["manifest.json"] = change(entries["manifest.json"].decode())
    with zipfile.ZipFile(path, "w") as file:
        for name, content in entries.items():
            file.writestr(name, content)


def run(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
