"""A run that stops goes on from its folder, and no folder is misread or overwritten."""

import json
import shutil
import signal
import subprocess
import sys

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fixtures.write_version_1_tools import BATCH, BATCH_MODEL
from numpy.testing import assert_allclose
from oracles import evidence, matern52
from saving import FIXTURES, assert_identical

import gpjax_lite as gpl
from gpjax_lite.batch import runner
from gpjax_lite.batch.jobs import fit_items

slow = pytest.mark.slow
X, YS = BATCH
SHARED = gpl.GP(gpl.Matern52(gpl.param(shared=True)))


def run(folder, gp=BATCH_MODEL, ys=YS, **options):
    return gpl.fit_many(gp, X, ys, checkpoint=folder, **options)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def saved_indices(*files):
    return sorted(i for file in files for i in read(file)["indices"].tolist())


def read(file):
    with np.load(file) as arrays:
        return dict(arrays)


def assert_same_fits(found, expected):
    assert_identical(*((f.model, f.status, f.steps, f.at_bound) for f in (found, expected)))
    assert_identical(found.log_marginal_likelihood, expected.log_marginal_likelihood)


@pytest.fixture(scope="module")
def whole():
    """The run without a checkpoint."""
    return run(None)


@pytest.fixture(scope="module")
def whole_without_priors():
    """The same by maximum likelihood, as version 1 fitted."""
    return run(None, objective="marginal_likelihood")


class Watch:
    """The datasets that have been fitted. Fitting is interrupted once, after `stop` of them."""

    def __init__(self):
        self.fitted, self.stop, self._execute = [], np.inf, runner.execute

    def execute(self, job, *arguments):
        for piece in self._execute(job, *arguments):
            self.fitted.extend(piece[0].tolist() if job is fit_items else [])
            yield piece
            if len(self.fitted) >= self.stop:
                self.stop = np.inf
                raise KeyboardInterrupt


@pytest.fixture
def watch(monkeypatch, whole):
    watch = Watch()
    monkeypatch.setattr(runner, "execute", watch.execute)
    return watch


def test_an_interrupted_run_fits_each_dataset_once(whole, watch, tmp_path):
    watch.stop = 2
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path)
    assert len(watch.fitted) == 2
    for _ in range(2):
        assert_same_fits(run(tmp_path), whole)
        assert sorted(watch.fitted) == [0, 1, 2, 3]


KILLED = """
import os, signal, sys, jax
jax.config.update("jax_disable_most_optimizations", True)
sys.path.insert(0, sys.argv[2])
import gpjax_lite as gpl
from fixtures.write_version_1_tools import BATCH, BATCH_MODEL

replace, written = os.replace, []

def die_in_the_third_chunk(source, target):
    written.append("chunk" in os.path.basename(target))
    if sum(written) == 3:
        os.truncate(source, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)

os.replace = die_in_the_third_chunk
gpl.fit_many(BATCH_MODEL, *BATCH, checkpoint=sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@slow
def test_a_process_killed_while_writing_is_resumed_by_another(whole, watch, tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED, tmp_path, FIXTURES.parent], timeout=300)
    assert done.returncode == -signal.SIGKILL
    saved = saved_indices(*tmp_path.glob("chunk-*.npz"))
    assert len(saved) == 2
    assert_same_fits(run(tmp_path), whole)
    assert sorted(saved + watch.fitted) == [0, 1, 2, 3]


def flipped(content):
    """One bit is changed in the saved evidence."""
    at = content.index(b"\n", content.index(b"NUMPY", content.index(b"evidence.npy"))) + 7
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda v: v[: len(v) // 2], lambda v: bytes(len(v)), flipped],
    ids=["empty", "truncated", "zeros", "flipped"],
)
def test_a_damaged_chunk_is_fitted_again(damage, whole, watch, tmp_path):
    run(tmp_path)
    chunk = tmp_path / "chunk-1.npz"
    lost, watch.fitted = saved_indices(chunk), []
    chunk.write_bytes(damage(chunk.read_bytes()))
    for _ in range(2):
        assert_same_fits(run(tmp_path), whole)
        assert watch.fitted == lost


def test_no_flipped_bit_stops_a_run_or_changes_its_result(whole, tmp_path, rng):
    run(tmp_path)
    chunk = tmp_path / "chunk-1.npz"
    content = chunk.read_bytes()
    for position in rng.integers(len(content), size=60):
        damaged = bytearray(content)
        damaged[position] ^= 1 << rng.integers(8)
        chunk.write_bytes(damaged)
        assert_same_fits(run(tmp_path), whole)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"ys": YS + 1e-12}, "data"),
        ({"ys": YS[::-1]}, "data"),
        ({"y_std": 0.1}, "data"),
        ({"gp": gpl.GP(gpl.RBF(variance=gpl.param(bounds=(0.01, 50))))}, "model"),
        ({"gp": gpl.GP(gpl.Matern52(2, gpl.param(bounds=(0.01, 50))))}, "model"),
        ({"gp": gpl.GP(gpl.Matern52(variance=gpl.param(bounds=(0.01, 40))))}, "model"),
        ({"gp": eqx.tree_at(lambda gp: gp.inference, BATCH_MODEL, gpl.StateSpace())}, "model"),
        ({"max_steps": 999}, "options"),
        ({"objective": "loo"}, "options"),
    ],
)
def test_another_runs_folder_is_refused_untouched(change, part, tmp_path):
    run(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"differs in its {part}\\."):
        run(tmp_path, **change)
    assert contents(tmp_path) == before


@slow
def test_changed_code_under_the_same_name_is_refused(tmp_path):
    run(tmp_path, gpl.GP(gpl.Matern52(), lambda x: 3 + jnp.sin(x[0])))
    with pytest.raises(ValueError, match="differs in its model"):
        run(tmp_path, gpl.GP(gpl.Matern52(), lambda x: 3 + jnp.cos(x[0])))


@slow
def test_another_learning_rate_is_refused(tmp_path):
    run(tmp_path, optimizer=optax.adam(0.1))
    with pytest.raises(ValueError, match="differs in its model or optimizer"):
        run(tmp_path, optimizer=optax.adam(0.2))


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda file: file.unlink(), "lost its run.json"),
        (lambda file: file.write_text(file.read_text()[:20]), "run.json is damaged"),
        (lambda file: file.write_text(json.dumps({"version": 99})), "version 99.*Upgrade"),
    ],
    ids=["lost", "damaged", "newer"],
)
def test_a_folder_that_cannot_be_identified_is_refused_untouched(rewrite, message, tmp_path):
    run(tmp_path)
    rewrite(tmp_path / "run.json")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        run(tmp_path)
    assert contents(tmp_path) == before


def test_the_format_names_its_arrays(whole, tmp_path):
    run(tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["version"] == 2
    arrays = read(tmp_path / "chunk-1.npz")
    at = arrays["indices"]
    assert_allclose(arrays["evidence"], whole.log_marginal_likelihood[at])
    assert_allclose(arrays["value kernel.lengthscale"], whole.model.kernel.lengthscale[at])
    assert_allclose(arrays["upper kernel.variance"], 50)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    run("~/runs/first")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert saved_indices(*tmp_path.glob("home/runs/first/chunk-*.npz")) == [0, 1, 2, 3]


@slow
def test_a_search_for_shared_parameters_is_resumed(watch, tmp_path):
    expected = run(tmp_path / "whole", SHARED)
    first, watch.fitted = len(watch.fitted), []
    assert_same_fits(run(tmp_path / "whole", SHARED), expected)
    screening, watch.fitted = len(watch.fitted), []  # Starts are screened again in every run.
    assert screening < first - 8

    watch.stop = first - 6
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "cut", SHARED)
    assert_same_fits(run(tmp_path / "cut", SHARED), expected)
    assert len(watch.fitted) == first + screening
    assert np.ptp(expected.model.kernel.lengthscale) == 0


@pytest.fixture
def version_1(tmp_path):
    """A folder from release 0.1.0, which lacks the last dataset."""
    return shutil.copytree(FIXTURES / "checkpoint_1", tmp_path / "run")


def test_version_1_is_resumed_beside_its_files(version_1, whole_without_priors, watch):
    before = contents(version_1)
    fits = run(version_1, objective="marginal_likelihood")
    assert_same_fits(run(version_1, objective="marginal_likelihood"), fits)
    assert watch.fitted == [3] and fits.converged.all()
    after = contents(version_1)
    assert {name: v for name, v in after.items() if not name.startswith("version-2")} == before
    best = whole_without_priors.log_marginal_likelihood
    assert_allclose(fits.log_marginal_likelihood, best, atol=1e-4)
    for i, y in enumerate(YS):
        gp = fits[i].model
        gram = gp.kernel.variance * matern52(X, X, np.asarray(gp.kernel.lengthscale))
        expected = evidence(gram + gp.likelihood.variance * np.eye(12), y - gp.mean.value)
        assert_allclose(fits.log_marginal_likelihood[i], expected, rtol=1e-7)


def test_a_damaged_chunk_of_version_1_is_fitted_again(version_1, whole_without_priors, watch):
    (version_1 / "chunk-1.npz").write_bytes(b"")
    fits = run(version_1, objective="marginal_likelihood")
    assert sorted(watch.fitted) == [1, 3] and (version_1 / "chunk-1.npz").read_bytes() == b""
    best = whole_without_priors.log_marginal_likelihood
    assert_allclose(fits.log_marginal_likelihood, best, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"ys": YS + 0.01 * np.cos(5 * X)}, "saved likelihoods"),
        ({"ys": YS[[0, 2, 1, 3]]}, "saved likelihoods"),
        ({"ys": YS[:2]}, "more datasets"),
        ({"gp": gpl.GP(gpl.RBF(variance=gpl.param(bounds=(0.01, 50))))}, "another model"),
        ({"gp": gpl.GP(gpl.Matern52(variance=gpl.param(bounds=(0.01, 40))))}, "bounds"),
        ({"gp": gpl.GP(gpl.Matern52())}, "shapes"),
        ({"gp": SHARED}, "shared parameters"),
        ({"max_steps": 999}, "other options"),
        ({"objective": "posterior"}, "no default priors"),
    ],
)
def test_version_1_is_refused_untouched_where_it_cannot_be_verified(change, reason, version_1):
    before = contents(version_1)
    with pytest.raises(ValueError, match=f"version 1.*{reason}.*untouched.*with save"):
        run(version_1, **{"objective": "marginal_likelihood"} | change)
    assert contents(version_1) == before
    assert not (version_1 / "version-2").exists()
