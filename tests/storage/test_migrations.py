"""Files of earlier format versions open, and answer as they did."""

import datetime
import json
import re
import zipfile

import numpy as np
import pytest
from fixtures import write_version_2
from fixtures.write_version_1_tools import QUESTIONS, answer
from saving import FIXTURES, again, edit

from gpjax_lite.storage import load, save
from gpjax_lite.storage.migrations import VERSION


@pytest.fixture(scope="module")
def version_1():
    return load(FIXTURES / "version_1.gpl")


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
    path.write_bytes((FIXTURES / "version_1.gpl").read_bytes())
    edit(path, lambda text: re.sub(r'("state":{"type":"object","class":"[^"]*)', r"\1Former", text))
    assert "Former" in zipfile.ZipFile(path).read("manifest.json").decode()
    for entry in load(path).values():
        assert_answers(entry)


def version_of(path):
    with zipfile.ZipFile(path) as file:
        return json.loads(file.read("manifest.json"))["version"]


def test_the_fixtures_are_older_than_what_is_written(path):
    save(path, 1)
    assert version_of(path) == VERSION > 2
    assert [version_of(file) for file in FIXTURES.glob("version_1*.gpl")] == [1, 1]
    assert version_of(FIXTURES / "version_2.gpl") == 2


@pytest.fixture(scope="module")
def tools():
    return load(FIXTURES / "version_1_tools.gpl")


# Each of these goes through a different step of the migration.
QUICK = ("outputs", "outputs model", "gradients", "network batch", "evidence", "classes")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in QUESTIONS]
)
def test_every_kind_of_result_answers_as_it_did(name, tools, path, request):
    if name == "functions":  # Its highest frequencies magnify the last bit of float32 draws.
        request.getfixturevalue("optimised")
    obj, expected = tools[name]
    found = answer(name, obj)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-10)
    np.testing.assert_allclose(answer(name, again(path, obj)), found, rtol=1e-12)


@pytest.mark.parametrize("name", write_version_2.QUESTIONS)
def test_version_2_answers_as_it_did(name, path):
    obj, expected = load(FIXTURES / "version_2.gpl")[name]
    found = write_version_2.answer(name, obj)
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    np.testing.assert_allclose(write_version_2.answer(name, again(path, obj)), found, rtol=1e-12)
