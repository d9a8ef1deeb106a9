"""Files that are damaged, foreign, or of another precision."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from saving import X, Y, assert_identical, edit, run

import gpjax_lite as gpl
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.model.kernels.derivatives import DerivativeCross
from gpjax_lite.parameters.module import Parametrised
from gpjax_lite.storage import load, registry, save
from gpjax_lite.storage.migrations import VERSION
from gpjax_lite.storage.reader import Mismatch, Reader
from gpjax_lite.storage.writer import Writer


def test_a_failed_write_leaves_the_old_file(path, posterior, monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    save(path, "old")
    monkeypatch.setattr(np.lib.format, "write_array", full)
    with pytest.raises(OSError, match="No space"):
        save(path, posterior)
    assert load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def test_bad_paths(path, posterior):
    with pytest.raises(TypeError, match="file name first"):
        save(posterior, path)
    with pytest.raises(IsADirectoryError, match="Name a file"):
        save(path.parent, 1)
    with pytest.raises(FileNotFoundError, match="Create it first"):
        save(path / "deeper", 1)
    with pytest.raises(FileNotFoundError):
        load(path)


def test_foreign_and_newer_files(path):
    with path.open("wb") as file:
        np.savez(file, a=np.ones(2))
    for content in (path.read_bytes(), pickle.dumps(1), b"x,y\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a gpjax-lite file"):
            load(path)
    save(path, 1)
    edit(path, lambda text: json.dumps(json.loads(text) | {"version": VERSION + 1}))
    with pytest.raises(ValueError, match=f"newer format version {VERSION + 1}.*Upgrade"):
        load(path)


def test_damage_is_never_misread(path, posterior, rng):
    save(path, posterior)
    whole = path.read_bytes()
    for length in (0, 1, 30, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            load(path)
    refused = 0
    for position in rng.integers(len(whole), size=300):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            loaded = load(path)
        except ValueError as error:
            assert path.name in str(error)
            refused += 1
        else:  # The bit was in a header field that nothing depends on.
            assert_identical(loaded, posterior)
    assert refused > 150


@pytest.mark.parametrize("change", [("ExactState", "FormerState"), ('"factor"', '"former"')])
def test_a_state_of_another_layout_is_made_anew(path, posterior, change):
    save(path, posterior)
    edit(path, lambda text: text.replace(*change))
    assert_identical(load(path), posterior)


def test_stacked_posteriors_are_made_anew(path, posterior):
    stacked = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), posterior)
    save(path, stacked)
    edit(path, lambda text: text.replace("ExactState", "FormerState"))
    np.testing.assert_allclose(load(path).state.weights, stacked.state.weights, atol=1e-10)


def test_every_part_of_a_model_has_a_name():
    known, kinds = set(map(id, registry.built_in().values())), [Parametrised, AbstractState]
    for kind in kinds:
        kinds += kind.__subclasses__()
    own = {kind for kind in kinds if kind.__module__.startswith("gpjax_lite")}
    own = {kind for kind in own if not kind.__name__.startswith(("_", "Abstract", "MatrixFree"))}
    own -= {Parametrised, DerivativeCross}  # The second exists only inside a prediction.
    assert len(own) > 20
    assert [kind for kind in own if id(kind) not in known] == []


@pytest.mark.slow
def test_a_process_in_32_bit_mode_rounds_or_refuses(tmp_path, posterior):
    save(tmp_path / "fine", posterior)
    save(tmp_path / "offset_x", posterior.model.condition(X + 1e7, Y))
    save(tmp_path / "offset_y", posterior.model.condition(X, Y + 1e7))
    save(tmp_path / "huge", gpl.RBF(variance=1e50))
    save(tmp_path / "tiny", gpl.RBF(variance=1e-50))
    save(tmp_path / "integer", jnp.asarray([2**40]))
    code = f"""
import json, pathlib, pytest
from gpjax_lite.storage import load
folder = pathlib.Path({str(tmp_path)!r})
for name in ("offset_x", "offset_y", "huge", "tiny", "integer"):
    with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
        load(folder / name)
with pytest.warns(UserWarning, match="rounded to float32"):
    band = load(folder / "fine").predict_y({X.tolist()})
assert band.mean.dtype == "float32"
print(json.dumps([band.mean.tolist(), band.std.tolist()]))
"""
    band = posterior.predict_y(X)
    found = json.loads(run(code, JAX_ENABLE_X64="0"))
    np.testing.assert_allclose(found, [band.mean, band.std], atol=1e-4)


def test_a_batch_is_checked_for_rounding_one_dataset_at_a_time():
    x, ids = np.linspace(0, 1, 8), [7] * 4 + [9] * 4

    def narrowed(y):
        writer = Writer()
        node = writer.node(gpl.Datasets.from_groups(np.array(ids) + 1e-9, x, y), "obj")
        with jax.enable_x64(False):
            return Reader(writer.arrays.__getitem__, {}, narrow=True).value(node, "obj")

    assert narrowed(x).x.dtype == np.float32
    assert narrowed(x).ids.tolist() == [7 + 1e-9, 9 + 1e-9]
    with pytest.raises(Mismatch, match=r"obj\.y"):
        narrowed(x + 1e7 * (x > 0.5))
