"""A whole script that imports, fits 75 rows and predicts, in a new process each time."""

import os
import subprocess
import sys
import tempfile

from bench.harness import OURS, Case

_DATA = """
import numpy as np
x = np.linspace(0, 10, 75)[:, None]
y = np.sin(x[:, 0]) + np.random.default_rng(0).normal(0, 0.2, 75)
"""
_OURS = """
import gpjax_lite as gpl
band = gpl.fit(gpl.GP(gpl.Matern52()), x, y).predict_y(x[:50])
print(np.mean(np.asarray(band.std)))
"""
_SKLEARN = """
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
kernel = kernels.ConstantKernel() * kernels.Matern(nu=2.5) + kernels.WhiteKernel()
model = GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y)
print(np.mean(model.predict(x[:50], return_std=True)[1]))
"""


def script(source):
    def prepare(keeps_cache):
        kept = tempfile.TemporaryDirectory()

        def work():
            with tempfile.TemporaryDirectory() as fresh:
                environment = {k: v for k, v in os.environ.items() if "_CACHE" not in k}
                environment["XDG_CACHE_HOME"] = kept.name if keeps_cache else fresh
                command = [sys.executable, "-c", _DATA + source]
                return {"std": float(subprocess.check_output(command, env=environment))}

        return work

    return prepare


LIBRARIES = {OURS: script(_OURS), "sklearn": script(_SKLEARN)}
CASES = [
    Case("script, first ever", LIBRARIES, {"keeps_cache": False}, ("std",), 0.03, required=1 / 4),
    Case("script, later", LIBRARIES, {"keeps_cache": True}, ("std",), 0.03, required=1 / 2),
]
