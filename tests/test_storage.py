import dataclasses
import datetime
import decimal
import functools
import json
import os
import pickle
import re
import subprocess
import sys
import uuid
import zipfile
import zoneinfo
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpjax_lite as gpl
from gpjax_lite.inference.base import AbstractState
from gpjax_lite.params.module import Parametrised
from gpjax_lite.storage import archive, load, names, save
from gpjax_lite.storage.reader import Mismatch, Reader
from gpjax_lite.storage.writer import Writer


class Cauchy(gpl.AbstractStationary):
    order: int = eqx.field(static=True, default=1)

    def profile(self, r2):
        return (1 + r2) ** -self.order


@dataclasses.dataclass(frozen=True)
class Exponential:
    rate: float

    def log_prob(self, value):
        return -self.rate * value


class Flat:
    built = 0

    def __init__(self, level):
        self.level = level
        Flat.built += 1

    def log_prob(self, value):
        return self.level


def trend(x, slope=2.0):
    return slope * x[0]


X = np.random.default_rng(0).uniform(0, 5, (12, 2))
Y = np.where(np.arange(12) == 3, np.nan, np.sin(X).sum(1))


@pytest.fixture(scope="module")
def posterior():
    return gpl.GP(gpl.Matern52([1.1, 2.3]), likelihood=gpl.Gaussian(0.01)).condition(X, Y)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gpl"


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


def test_declarations_come_back_bit_for_bit(path):
    kernel = (
        gpl.RBF(gpl.param(bounds=(0.1, None), shared=True)).on(["when", "depth"])
        + 0.1 * gpl.Periodic(period=gpl.fixed(1 / 3)).on(0)
        + gpl.Polynomial(degree=3)
        + gpl.PoweredExponential(gpl.each([1.0, 2.0]), gpl.fixed(np.float32(0.7)))
    )
    gp = gpl.GP(kernel, gpl.LinearMean(), gpl.Gaussian(gpl.fixed(0.0), gpl.White()))
    assert_identical(again(path, gp), gp)


def test_posterior_keeps_its_state_and_column_names(path):
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(X, columns=["a", "b"])
    posterior = gpl.GP(gpl.RBF().on("b")).condition(table, Y, y_std=0.1)
    loaded = again(path, posterior)
    assert_identical(loaded, posterior)
    np.testing.assert_array_equal(
        loaded.predict_f(table[["b", "a"]]).mean, posterior.predict_f(table).mean
    )


def test_networks_need_no_supplying(path):
    key = jax.random.key(0)
    layers = [
        eqx.nn.MLP(2, 3, 4, 2, key=key),
        eqx.nn.LayerNorm(3),
        eqx.nn.Lambda(jax.nn.gelu),
        eqx.nn.MLP(3, "scalar", 4, 1, jnp.tanh, jax.nn.softplus, key=key),
    ]
    gp = gpl.GP(gpl.RBF(), gpl.fixed(eqx.nn.Sequential(layers)))
    assert_identical(again(path, gp), gp)


def test_own_code_loads_only_when_supplied(path):
    kernel = Cauchy(2, lengthscale=gpl.param(1.5, prior=Exponential(2.0)))
    gp = gpl.GP(kernel, functools.partial(trend, slope=3.0))
    save(path, gp)
    with pytest.raises(TypeError, match=r"custom=\[Cauchy, trend\]"):
        load(path, custom=[Exponential])
    renamed = {"Cauchy": Cauchy, "Exponential": Exponential, "trend": trend}
    for custom in ([Cauchy, Exponential, trend], sys.modules[__name__], renamed):
        loaded = load(path, custom=custom)
        assert loaded.mean([2.0]) == 6.0
        assert jax.tree.leaves(loaded.kernel) == jax.tree.leaves(kernel)
        assert loaded.kernel.order == 2
        assert dict(loaded.kernel._specs)["lengthscale"].prior.distribution == Exponential(2.0)


def test_loading_calls_no_constructor_and_keeps_a_prior_shared(path):
    kernel = gpl.RBF(gpl.param(prior=Flat(0.5)))
    built = Flat.built
    first, second = again(path, (kernel, kernel), custom=Flat)
    assert Flat.built == built
    assert_identical(first, second)
    assert dict(first._specs)["lengthscale"].prior.distribution.log_prob(1.0) == 0.5


def test_a_changed_class_is_named(path):
    class Changed(gpl.RBF):
        width: float = eqx.field(kw_only=True)

    save(path, Cauchy())
    with pytest.raises(ValueError, match=r"Changed differ in the fields \['order', 'width'\]"):
        load(path, custom={"Cauchy": Changed})


@pytest.mark.parametrize("name", ["this:s", "json.tool:main", "jax.numpy.load", "gpjax_lite.save"])
def test_names_in_a_file_import_nothing(path, name):
    save(path, trend)
    edit(path, lambda text: text.replace(f"{__name__}:trend", name))
    modules = set(sys.modules)
    with pytest.raises(TypeError, match="holds no code"):
        load(path)
    edit(path, lambda text: json.dumps(json.loads(text) | {"custom": []}))
    with pytest.raises(ValueError, match="unknown here"):
        load(path)
    assert set(sys.modules) == modules


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, -0.0, 0.1, float("inf"), 1j, "é\ud800", b"\0", (), {1: {2}, (3,): []}],
        [
            slice(1, None),
            range(3),
            frozenset("a"),
            gpl.Status.MAX_STEPS,
            jnp.float32,
            np.dtype("f4"),
        ],
        [decimal.Decimal("1.10"), uuid.UUID(int=5), datetime.timedelta(-1, 2, 3)],
        [datetime.date(2020, 2, 29), datetime.datetime(2020, 1, 1, 2, 3, 4, 5)],
        datetime.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        np.array(["a", "βγ"]),
        np.array(["2020-01-01", "NaT"], "M8[ns]"),
        np.array([[("a", 1), None], [datetime.date(2020, 1, 1), 2**70]], object),
        np.asfortranarray(np.arange(6, dtype="u8").reshape(2, 3)),
        [np.float32(0.1), np.str_("a"), np.zeros((0, 2)), np.array(np.nan)],
    ],
)
def test_plain_values(path, value):
    assert repr(again(path, value)) == repr(value)


def test_pandas_times_equal_what_was_saved(path):
    pd = pytest.importorskip("pandas")
    times = [pd.Timestamp("2020-01-01 12:00", tz="Asia/Tokyo"), pd.Timestamp(5), pd.Timedelta(7)]
    assert again(path, times) == times


def test_jax_arrays_keep_their_types(path):
    arrays = [jnp.asarray(1.5), jnp.ones(2, jnp.bfloat16), jax.random.PRNGKey(1)]
    loaded = again(path, arrays)
    assert_identical(loaded, arrays)
    assert [a.weak_type for a in loaded] == [True, False, False]
    for key in (jax.random.key(3), jax.random.split(jax.random.key(4, impl="rbg"))):
        loaded = again(path, key)
        assert loaded.dtype == key.dtype
        np.testing.assert_array_equal(jax.random.key_data(loaded), jax.random.key_data(key))


def _closure(slope):
    def line(x):
        return slope * x

    return line


def _loop():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gpl.GP(gpl.RBF(), lambda x: x[0]), "obj.mean is a lambda"),
        (lambda: [_closure(1), _closure(2)], r"obj\[1\] is one of two"),
        (lambda: gpl.GP(gpl.RBF(), gpl.ConstantMean(1.0).__call__), "obj.mean is a method"),
        (lambda: {"a": np.random.default_rng(0)}, r"obj\['a'\] is a numpy.*cannot be saved"),
        (lambda: sys, "cannot be saved"),
        (_loop, "holds itself"),
    ],
)
def test_what_could_not_be_loaded_is_refused(path, make, message):
    save(path, "old")
    with pytest.raises(TypeError, match=message):
        save(path, make())
    assert load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def test_traced_values_are_refused(path):
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda value: save(path, gpl.RBF(value)), 1.0)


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
    edit(path, lambda text: json.dumps(json.loads(text) | {"version": archive.VERSION + 1}))
    with pytest.raises(ValueError, match="newer format version 2.*Upgrade"):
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
    known, kinds = set(map(id, names.built_in().values())), [Parametrised, AbstractState]
    for kind in kinds:
        kinds += kind.__subclasses__()
    own = {kind for kind in kinds if kind.__module__.startswith("gpjax_lite")}
    assert len(own) > 20
    assert [kind for kind in own if id(kind) not in known] == []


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


@pytest.fixture(scope="module")
def version_1():
    return load(Path(__file__).with_name("fixtures") / "version_1.gpl")


def assert_answers(entry):
    obj = entry["object"]
    band = getattr(obj, "posterior", obj).predict_y(entry["x"], **entry["options"])
    np.testing.assert_allclose((band.mean, band.variance), entry["answer"], rtol=1e-6)


def test_version_1_opens_whole(version_1, path):
    fit, fits = (version_1[name]["object"] for name in ("Fit", "Fits"))
    assert fit.converged and len(fit.history) == fit.steps + 1
    assert fits.ids.tolist() == ["north", datetime.date(2020, 2, 29)]
    assert fits.to_columns()["converged"].all()
    assert_answers(version_1["Fit"])
    for name, entry in version_1.items():
        assert repr(again(path, entry["object"])) == repr(entry["object"]), name


@pytest.mark.slow
def test_version_1_gives_its_predictions(version_1):
    for entry in version_1.values():
        assert_answers(entry)


@pytest.mark.slow
def test_version_1_does_not_depend_on_its_states(path):
    path.write_bytes((Path(__file__).with_name("fixtures") / "version_1.gpl").read_bytes())
    edit(path, lambda text: re.sub(r'("state":{"type":"object","class":"[^"]*)', r"\1Former", text))
    assert "Former" in zipfile.ZipFile(path).read("manifest.json").decode()
    for entry in load(path).values():
        assert_answers(entry)
