"""The language model example, for a few steps alone and under torchrun, and in full on a GPU."""

import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

SCRIPT = str(Path(__file__).parents[1] / "examples" / "train_language_model.py")


def assert_learns_as_the_reference(output, plot, tolerance):
    first, last, *reference = map(float, re.findall(r"loss (\S+),", output))
    assert last < first - 0.5
    assert [first, last] == pytest.approx(reference, abs=tolerance)
    assert not find_spec("matplotlib") or plot.read_bytes().startswith(b"\x89PNG")


def train(steps, plot, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, f"--steps={steps}", f"--plot={plot}"])
    runpy.run_path(SCRIPT, run_name="__main__")
    return capsys.readouterr().out


def test_alone(tmp_path, monkeypatch, capsys):
    tolerance = 5e-3 if torch.cuda.is_available() else 2e-4  # bf16, or the last digit printed
    plot = tmp_path / "loss.png"
    assert_learns_as_the_reference(train(5, plot, monkeypatch, capsys), plot, tolerance)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_bf16_curves_agree_for_300_steps(tmp_path, monkeypatch, capsys):
    """Rounding flips a choice now and then, so the two runs drift apart as two seeds would, only less."""
    torch.use_deterministic_algorithms(False)  # as the example is run
    output = train(300, tmp_path / "loss.png", monkeypatch, capsys)
    losses, (mean, most) = re.findall(r"loss (\S+),", output), re.findall(r"by (\S+)%", output)
    assert float(losses[-1]) < 2 and float(mean) < 1 and float(most) < 5, output


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    env = os.environ | env | {"MOEKIT_TARGET": ""}
    run = subprocess.run([*torchrun, SCRIPT, "--steps=5"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert_learns_as_the_reference(run.stdout, tmp_path / "loss.png", 2e-4)
