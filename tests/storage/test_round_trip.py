"""What a file can hold."""

import dataclasses
import datetime
import decimal
import functools
import json
import sys
import uuid
import zoneinfo

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from saving import FIXTURES, X, Y, again, assert_identical, edit, run

import gpjax_lite as gpl
from gpjax_lite.storage import load, save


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


def _twin():
    def line(x):
        return x

    return line


def _nested_closure(slope):
    def scaled(x):
        return slope * x

    def line(x):
        return scaled(x) + 1

    return line


def _array_default(slope):
    def line(x, slope=slope):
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
        (lambda: [_twin(), _twin()], r"obj\[1\] is one of two"),
        (lambda: gpl.GP(gpl.RBF(), _closure(2.0)), "obj.mean is a closure over slope"),
        (lambda: jax.jit(_closure(2.0)), "closure over slope"),
        (lambda: functools.partial(_closure(jnp.sin)), "closure over slope"),
        (lambda: _nested_closure(2.0), "closure over slope"),
        (lambda: _array_default(np.ones(2)), "closure over slope"),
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


def test_a_local_function_that_calls_a_helper_is_saved(path):
    def double(x):
        return 2 * x

    def line(x):
        return double(x[0])

    assert again(path, gpl.GP(gpl.RBF(), line), custom=[line]).mean is line


def test_saving_needs_no_extra(path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "sklearn", "pandas", "polars"]))
import gpjax_lite as gpl
gpl.save({str(path)!r}, gpl.GP(gpl.RBF(2.5)))
gp = gpl.load({str(path)!r})
gpl.save({str(path)!r}, gp.condition([0.0], [3.0]))
print(gp.kernel.lengthscale, *gpl.load({str(path)!r}).predict_f([0.0]).mean)
print(len(gpl.load({str(FIXTURES / "version_1_tools.gpl")!r})))
"""
    assert list(map(float, run(code).split())) == pytest.approx([2.5, 1.5, 24])
