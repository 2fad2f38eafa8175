"""Every check of the project. `uv run nox` runs the usual ones, and `uv run nox -t full` all of them.

They run in the environment that `uv run` made. Only `install` makes its own.
"""

import functools
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"

ROOT = Path(__file__).parent
PACKAGES = ["routing", "permute", "gemm", "reduce"]
ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"]


def pytest(session: nox.Session, *args: str) -> None:
    """Arguments after `--` go to pytest. Each worker holds a copy of torch, and on a GPU its own share of memory."""
    workers = "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"
    session.run("pytest", "--quiet", *workers, *args, *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session(tags=["full"])
def lint(session: nox.Session) -> None:
    """Check the style of all code, and that the lock file works on any machine."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    locked = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    if others := {package["source"].get("registry") for package in locked} - {None, "https://pypi.org/simple"}:
        session.error(f"uv.lock must name only the default registry, and names {others}")


@nox.session(tags=["full"])
def types(session: nox.Session) -> None:
    """Check the source's annotations."""
    session.run("mypy")


@nox.session(tags=["full"])
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def unit(session: nox.Session, package: str) -> None:
    """Test one package."""
    pytest(session, f"packages/{package}")


@nox.session(tags=["full"])
def integration(session: nox.Session) -> None:
    """Test what spans packages."""
    pytest(session, "tests-integration", "-m", "not slow")


@nox.session(tags=["full"], default=False)
def slow(session: nox.Session) -> None:
    """Run the tests that start several processes, or go through all of transformers' models."""
    pytest(session, "-m", "slow")


@nox.session(tags=["full"])
def install(session: nox.Session) -> None:
    """Outside the checkout, use each package alone, all the wheels together, and HEAD from a git URL."""
    with tempfile.TemporaryDirectory() as folder:
        session.run("uv", "build", "--quiet", "--all-packages", "--out-dir", folder, env={"MOEKIT_RELEASE": "1"})
        wheels = {wheel.name.split("-")[0]: str(wheel) for wheel in Path(folder).glob("*.whl")}

        def run_with(requirements: list[str], *command: str) -> None:
            """In a new environment, whose files uv links from its cache."""
            uv = ["uv", "--quiet", "--directory", folder]
            session.run(*uv, "venv", "--clear", "--python", sys.executable, "env")
            session.run(*uv, "pip", "install", "--python", "env", *requirements)
            with session.chdir(folder):
                session.run(f"{folder}/env/bin/{command[0]}", *command[1:], env={"PYTHONPATH": None})

        for package in PACKAGES:
            run_with([wheels[f"moekit_{package}"]], "python", "-c", f"import moekit_{package}")
        run_with(list(wheels.values()), "moekit", "bench")
        run_with([f"git+{ROOT.as_uri()}"], "moekit", "bench")


@functools.cache
def card() -> str:
    """The architecture of this machine's GPU, or "cpu". Asked in another process, so that nox holds no GPU memory."""
    script = "import torch; from moekit._runtime import target; "
    script += "print(target(torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')).arch)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def architecture(session: nox.Session) -> None:
    """Run the tests on a card of this architecture, or without one, compile every kernel for it."""
    if card() == session.name:
        pytest(session)
    else:
        pytest(session, "--compile-for", session.name)
        session.warn(f"No {session.name} card here: its kernels were only compiled, and none was run.")


for name in ARCHITECTURES:
    nox.session(architecture, name=name, tags=["full"], default=name in ("sm_86", "sm_90"))
