"""Files of format version 1 open, and answer as they did."""

import datetime
import re
import zipfile

import numpy as np
import pytest
from saving import FIXTURES, again, edit

from gpjax_lite.storage import load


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
