"""The language model example, for a few steps: alone, and under torchrun."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = str(Path(__file__).parents[1] / "examples" / "train_language_model.py")


def assert_learns_as_the_reference(output, plot, tolerance):
    first, last, *reference = map(float, re.findall(r"loss (\S+),", output))
    assert last < first - 0.5
    assert [first, last] == pytest.approx(reference, abs=tolerance)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--steps=5", f"--plot={tmp_path / 'loss.png'}"])
    runpy.run_path(SCRIPT, run_name="__main__")
    tolerance = 5e-3 if torch.cuda.is_available() else 2e-4  # bf16, or the last digit printed
    assert_learns_as_the_reference(capsys.readouterr().out, tmp_path / "loss.png", tolerance)


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    env = os.environ | env | {"MOEKIT_TARGET": ""}
    run = subprocess.run([*torchrun, SCRIPT, "--steps=5"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert_learns_as_the_reference(run.stdout, tmp_path / "loss.png", 2e-4)
