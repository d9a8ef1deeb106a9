"""The script behind `make gpu-check`."""

import subprocess
import sys
from pathlib import Path

import pytest


def gpu_check(*options):
    command = [sys.executable, "-m", "bench.gpu_check", *options]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_the_check_fails_without_a_gpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    done = gpu_check()
    assert done.returncode == 1 and "no GPU" in done.stderr


@pytest.mark.slow
def test_the_check_rehearses_on_a_cpu(tmp_path):
    done = gpu_check("--cpu", "--output", tmp_path / "results")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "results").read_text() == done.stdout
    assert done.stdout.count(" ok") == 2 and done.stdout.count("=>") == 2, done.stdout
