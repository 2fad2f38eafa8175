import importlib.metadata
import types

import pytest
import torch
import transformers
import triton

from moekit._runtime import _target
from moekit.cli import main


@pytest.fixture
def info(capsys, monkeypatch):
    """Runs the command with this MOEKIT_TARGET, and returns what it printed."""

    def run(target=""):
        monkeypatch.setenv("MOEKIT_TARGET", target)
        main(["info"])
        return dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())

    return run


def test_names_the_versions_that_run(info):
    printed = info()
    assert all(printed[module.__name__] == module.__version__ for module in (torch, triton, transformers))
    assert printed["cpu"] == "plain-PyTorch references" and "MOEKIT_TARGET" not in printed


def test_a_bare_tree_without_a_gpu(info, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    printed = info()
    assert printed["moekit"] == printed["moekit-gemm"] == "not installed" and "peft" not in printed
    assert printed["GPU"] == "torch sees none"


@pytest.mark.parametrize(
    ("major", "target", "kernels"),
    [
        (8, "sm_90,hopper", "portable kernels, with tiles for sm_90"),
        (9, "sm_90", "Hopper and portable kernels, with tiles for sm_90"),
        (9, "sm_90,portable", "portable kernels, with tiles for sm_90"),
        (9, "sm_86,hopper", "portable kernels, with tiles for sm_86"),
    ],
)
def test_each_card_shows_the_kernels_of_a_forced_target(info, monkeypatch, major, target, kernels):
    card = types.SimpleNamespace(name="Card", major=major, minor=0, total_memory=80 * 2**30)
    monkeypatch.setattr("moekit._runtime._target", _target.__wrapped__)  # so that this card is not remembered
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    printed = info(target)
    assert printed["cuda:0"] == printed["cuda:1"] == f"Card (capability {major}.0, 80 GiB): {kernels}"
    assert printed["MOEKIT_TARGET"] == target and "GPU" not in printed


@pytest.mark.gpu
def test_names_the_real_card(info):
    line = info()["cuda:0"]
    assert line.startswith(torch.cuda.get_device_name(0)) and "portable kernels" in line


def test_a_bad_target_is_reported_after_the_versions(info, capsys):
    with pytest.raises(SystemExit, match=r"moekit info: MOEKIT_TARGET takes .* got 'sm_9'"):
        info("sm_9")
    assert f"torch: {torch.__version__}" in capsys.readouterr().out
