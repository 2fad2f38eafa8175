"""Runs every package's tests in one of three ways.

With a GPU, kernels run on it. Without one, the portable kernels run in Triton's interpreter. With
`--compile-for ARCH`, only the tests that take the `binaries` fixture run, and their kernels are only compiled.

On a GPU, MOEKIT_TARGET=ARCH runs the tests with that architecture's tiles.
"""

import os

import hypothesis
import pytest
import torch

GPU = torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--compile-for", metavar="ARCH", help="compile every kernel for this architecture; run none")
    parser.addoption("--examples", metavar="N", type=int, default=20, help="cases per property test (default: 20)")


def pytest_configure(config):
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=config.getoption("--examples"),
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")
    if config.getoption("--compile-for"):
        return
    if not GPU:
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
        from testing import interpreter

        interpreter.repair()


def pytest_collection_modifyitems(config, items):
    compiling = bool(config.getoption("--compile-for"))
    items[:] = [item for item in items if ("binaries" in item.fixturenames) == compiling]
    for item in items:
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded_and_dirty():
    """Seeds torch, and has it fill new buffers with NaN or the largest integer, so that an unwritten element shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.cuda.empty_cache()  # several workers share one card


@pytest.fixture
def device(monkeypatch):
    """The device whose tensors go to the kernels. Without this fixture, CPU tensors go to the references."""
    if GPU:
        return torch.device("cuda", torch.cuda.current_device())
    monkeypatch.setenv("MOEKIT_TARGET", os.environ.get("MOEKIT_TARGET", "sm_90,portable"))
    return torch.device("cpu")


@pytest.fixture(params=["portable", pytest.param("hopper", marks=pytest.mark.gpu)])
def family(request, device, monkeypatch):
    """Runs the test once on each family of GEMM kernels."""
    from moekit._runtime import target

    monkeypatch.setenv("MOEKIT_TARGET", f"{os.environ.get('MOEKIT_TARGET', '')},{request.param}")
    if target(device).family != request.param:
        pytest.skip("needs a Hopper GPU")
    return request.param


@pytest.fixture
def binaries(request, monkeypatch):
    """The kernels that the test launches on CPU tensors, compiled and not run. Each must fit the architecture."""
    from moekit._runtime import ARCHITECTURES
    from testing import compiler

    arch = request.config.getoption("--compile-for")
    monkeypatch.setenv("MOEKIT_TARGET", arch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    torch.use_deterministic_algorithms(False)  # leaves full-size buffers untouched, so they cost no memory
    with compiler.compile_only(arch) as made:
        yield made
    for binary in made:
        assert binary.metadata.shared <= ARCHITECTURES[arch][0], f"{binary.name} needs too much shared memory"
        if arch in ("sm_90", "sm_100", "sm_120"):
            assert "griddepcontrol.wait" in binary.asm["ptx"], f"{binary.name} does not wait for its inputs"
        assert not compiler.main_loop_spills(binary), f"{binary.name} spills registers in its main loop"
        assert not compiler.serialises_wgmma(binary), f"{binary.name} waits after every wgmma"
