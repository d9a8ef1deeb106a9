"""Several devices and hosts, in processes of their own on loopback."""

import pytest
from hosts import run_on_hosts

pytestmark = pytest.mark.slow

SETUP = """
rng = np.random.default_rng(0)
x = rng.uniform(0, 6, 40_000)
y = np.sin(x) + rng.normal(0, 0.1, 40_000)
sparse = gpl.GP(gpl.RBF(), inference=gpl.SGPR(gpl.fixed(np.linspace(0, 6, 16))))
"""

UNEQUAL_HOSTS = """
import time, types
import gpjax_lite.batch.execute as execute, gpjax_lite.fitting.fit as fitting
execute.core_count = lambda: 1 + 3 * process
rate = 1000.0 ** (1 - 2 * process)
clock = types.SimpleNamespace(perf_counter=lambda: rate * time.perf_counter())
fitting.time = clock

ys = y[:12] + 100.0 * np.arange(64)[:, None]
fits = gpl.fit_many(gpl.GP(gpl.RBF()), np.tile(x[:12], (64, 1)), ys, progress=False)
assert np.abs(fits.model.mean.value - 100 * np.arange(64)).max() < 2
assert np.abs(fits.predict_f(x[:1]).mean[:, 0] - ys[:, 0]).max() < 1
fit = gpl.fit(sparse, x, y, restarts=0, progress=False)
assert fit.converged and abs(fit.model.likelihood.variance - 0.01) < 1e-3
"""

PLACED = """
from jax.sharding import Mesh, NamedSharding, PartitionSpec
second, everywhere = jax.devices()[1], NamedSharding(Mesh(jax.devices(), "any"), PartitionSpec())
evidence = gpl.GP.log_marginal_likelihood
iterative, near = (gpl.GP(gpl.RBF(), inference=m) for m in (gpl.Iterative(), gpl.Vecchia()))
slopes = [jax.grad(evidence)(near, *data).kernel.lengthscale
          for data in ((x[:2000], y[:2000]), jax.device_put((x[:2000], y[:2000]), second))]
assert np.isclose(*slopes)
for gp, rows in (sparse, 40_000), (iterative, 100), (near, 2000):
    data = x[:rows], y[:rows]
    expected, placed = evidence(gp, *data), jax.device_put(data, second)
    assert len(expected.devices()) == 2
    with jax.default_device(second):
        chosen = evidence(gp, *data)
    for found in evidence(gp, *placed), jax.jit(evidence)(gp, *placed), chosen:
        assert found.devices() == {second} and np.isclose(found, expected)
    program = jax.jit(evidence).lower(gp, *jax.device_put(data, everywhere))
    assert "manual" in program.as_text()
    assert np.isclose(program.compile()(gp, *jax.device_put(data, everywhere)), expected)
fit = gpl.fit(gpl.GP(gpl.RBF()), *placed, progress=False)
assert fit.model.kernel.variance.devices() == fit.predict_y(x[:3]).mean.devices() == {second}

seen = set()
def mean(point):
    seen.add(jax.config.jax_default_device)
    return 0.0
gp = gpl.fixed(gpl.GP(gpl.RBF(), mean))
with jax.default_device(second):
    fits = gpl.fit_many(gp, x[:9], y[:27].reshape(3, 9), progress=False)
assert seen == {second}
assert np.isclose(fits.log_marginal_likelihood[0], evidence(gp, x[:9], y[:9]))
"""


@pytest.mark.parametrize(
    ("script", "hosts"), [(UNEQUAL_HOSTS, 2), (PLACED, 1)], ids=["hosts", "placed"]
)
def test_unequal_hosts_agree_and_placed_data_stay(script, hosts):
    assert run_on_hosts(SETUP + script, hosts, 2 // hosts) == [0] * hosts
