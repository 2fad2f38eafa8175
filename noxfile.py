"""Every check of the project. `uv run nox` runs the usual ones, and `uv run nox -t full` all of them.

They run in the environment that `uv run` made, whose locked versions are the newest supported. Only `install` and
`oldest` make their own.
"""

import email
import functools
import os
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"

ROOT = Path(__file__).parent
PACKAGES = ["routing", "permute", "gemm", "reduce"]
ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"]
OLDEST_PYTHON = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"].removeprefix(">=")


def pytest(session: nox.Session, *args: str, **env: str) -> None:
    """Arguments after `--` go to pytest. Each worker holds a copy of torch, and on a GPU its own share of memory."""
    workers = "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"
    env["OMP_NUM_THREADS"] = "1"
    passing = [0, 5] if session.posargs else [0]  # with 5, a `-k` left this run no tests
    session.run("pytest", "--quiet", *workers, *args, *session.posargs, env=env, success_codes=passing)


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
    pytest(session, f"packages/{package}", "-m", "not slow")


@nox.session(tags=["full"])
def integration(session: nox.Session) -> None:
    """Test what spans packages."""
    pytest(session, "tests-integration", "-m", "not slow")


@nox.session
def kernels(session: nox.Session) -> None:
    """Compile each kernel's usual forms for sm_90. The `sm_90` session takes the rest too."""
    pytest(session, "--compile-for", "sm_90", "-m", "not slow")


@nox.session(tags=["full"], default=False)
def slow(session: nox.Session) -> None:
    """Run the tests that take long, such as those that start processes or go through all of transformers' models."""
    pytest(session, "-m", "slow")


@nox.session(tags=["full"], default=False, venv_backend="uv", python=OLDEST_PYTHON)
def oldest(session: nox.Session) -> None:
    """With each dependency at its declared lower bound, run the tests and compile every kernel for sm_90."""
    session.install("--resolution=lowest-direct", "--upgrade", "--editable", ".[lora,plot]")
    session.install("--group=test")
    session.run("moekit", "info")
    pytest(session)
    pytest(session, "--compile-for", "sm_90")


def check_distribution(session: nox.Session, project: Path, wheel: Path) -> None:
    """The wheel and the sdist beside it are typed and licensed, and describe a version that the changelog has."""
    name, version = wheel.name.split("-")[:2]
    stem, licence = f"{name}-{version}", (ROOT / "LICENSE").read_bytes()
    with zipfile.ZipFile(wheel) as built, tarfile.open(wheel.with_name(f"{stem}.tar.gz")) as source:
        metadata = email.message_from_bytes(built.read(f"{stem}.dist-info/METADATA"))
        fields = "Summary", "License-Expression", "Keywords", "Classifier", "Requires-Python"
        present = {
            "py.typed in the wheel": f"{name}/py.typed" in built.namelist(),
            "py.typed in the sdist": f"{stem}/src/{name}/py.typed" in source.getnames(),
            "the licence in the wheel": built.read(f"{stem}.dist-info/licenses/LICENSE") == licence,
            "the licence in the sdist": source.extractfile(f"{stem}/LICENSE").read() == licence,
            "a readme": metadata.get_payload(),
            "a changelog entry": f"## {version}" in (project / "CHANGELOG.md").read_text(),
            "dependencies that outlive the checkout": "file:" not in str(metadata.get_all("Requires-Dist")),
            **{field: metadata[field] for field in fields},
        }
    if missing := [what for what, found in present.items() if not found]:
        session.error(f"{stem} lacks {', '.join(missing)}")


@nox.session(tags=["full"])
def install(session: nox.Session) -> None:
    """Check the builds. Outside the checkout, use each wheel alone, all of them together, and HEAD from a git URL."""
    with tempfile.TemporaryDirectory() as folder:
        session.run("uv", "build", "--quiet", "--all-packages", "--out-dir", folder, env={"MOEKIT_RELEASE": "1"})
        wheels = {wheel.name.split("-")[0]: str(wheel) for wheel in Path(folder).glob("*.whl")}
        projects = {"moekit": ROOT} | {f"moekit_{package}": ROOT / "packages" / package for package in PACKAGES}
        for name, project in projects.items():
            check_distribution(session, project, Path(wheels[name]))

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
        run_with([f"git+{ROOT.as_uri()}"], "moekit", "info")
        # pip deletes its clone, so what it has installed must still resolve without that.
        pip = f"{folder}/env/bin/python", "-m", "pip", "--quiet"
        session.run("uv", "--quiet", "pip", "install", "--python", f"{folder}/env", "pip")
        session.run(*pip, "install", "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
        session.run(*pip, "install", "moekit")


CARD = """
import torch
from triton.runtime import driver
from moekit._runtime import ARCHITECTURES, target

gpu = torch.cuda.is_available()
room = driver.active.utils.get_device_properties(0)["max_shared_mem"] if gpu else 0
print(target(torch.device("cuda:0" if gpu else "cpu")).arch, *(a for a in ARCHITECTURES if ARCHITECTURES[a][0] <= room))
"""


@functools.cache
def card() -> list[str]:
    """The architecture of this machine's GPU, or "cpu", and then those whose tiles fit in its shared memory.

    Asked in another process, so that nox holds no GPU memory.
    """
    env = os.environ | {"MOEKIT_TARGET": ""}
    return subprocess.check_output([sys.executable, "-c", CARD], env=env, text=True).split()


def architecture(session: nox.Session) -> None:
    """Test on a card of this architecture. Without one, compile for it, and run its tiles on any card they fit."""
    arch, (own, *fitting) = session.name, card()
    if arch == own:
        pytest(session)
        return
    pytest(session, "--compile-for", arch)
    if arch in fitting:
        pytest(session, MOEKIT_TARGET=arch)
        session.warn(f"No {arch} card here: its kernels were compiled, and its portable tiles were run on {own}.")
    else:
        session.warn(f"No {arch} card here: its kernels were only compiled, and none was run.")


for name in ARCHITECTURES:
    nox.session(architecture, name=name, tags=["full"], default=False)
