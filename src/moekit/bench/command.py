"""The arguments of `moekit bench`."""

import argparse
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import torch

from moekit import bench
from moekit.bench.check import WrongResult
from moekit.bench.peers import PEERS
from moekit.bench.workload import DTYPES, MODELS, STANDARD, Settings, Shape


def run(command: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.device == "cuda" and not torch.cuda.is_available():
        command.error("--device cuda needs a GPU, and torch sees none")
    if args.chart and "layer" not in args.suites:
        command.error("--chart draws the layer suite, which is not among those to run")
    for suite, (package, extra) in bench.NEEDS.items():
        if suite in args.suites and not importlib.util.find_spec(package):
            command.error(f"the {suite} suite needs {package}, which moekit's '{extra}' extra installs")
    if args.kernels == "portable":
        os.environ["MOEKIT_TARGET"] = "portable"
    shapes = {name: shape._replace(T=args.tokens or shape.T) for named in args.shape for name, shape in named.items()}
    peers = [peer for peer in PEERS if peer in args.peers]
    settings = Settings(torch.device(args.device), args.dtype, args.routing, args.transposed, shapes, peers)
    try:
        bench.run(args.suites, settings, args.json, args.chart)
    except (WrongResult, torch.OutOfMemoryError) as error:
        sys.exit(f"moekit bench: {error}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", type=_suite, default=["layer"], metavar="SUITE", help=f"{_SUITES} (default: layer)")
    add("--dtype", choices=DTYPES, default="bf16", help="for all but routing and reduce (default: bf16)")
    add("--routing", choices=["uniform", "skewed"], default="uniform", help="how evenly tokens choose experts")
    add("--transposed", action="store_true", help="store weights as [E, in, out], not [E, out, in]")
    add("--kernels", choices=["best", "portable"], default="best", help="the family of kernels (default: best)")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--json", type=_writable, metavar="PATH", help="save the results, after every table")

    add = parser.add_argument_group("shapes, peers and the chart").add_argument
    shapes = f"T,H,I,E,K; a standard shape ({', '.join(STANDARD)}); 'all' of those; or a model ({', '.join(MODELS)})"
    shapes += " (default: qwen3-30b)"
    add("--shape", nargs="+", type=_shapes, default=[_shapes("qwen3-30b")], help=f"for layer and gates: {shapes}")
    add("--tokens", type=_positive, metavar="T", help="replaces each shape's token count")
    add("--peers", nargs="+", choices=[*PEERS, "none"], default=PEERS, help="(default: all)")
    add("--chart", type=_chart, metavar="PATH", help="draw the layer's ratios to the bound, as .svg or .png")


_SUITES = ", ".join(bench.SUITES)


def _suite(text: str) -> str:
    if text not in bench.SUITES:
        raise argparse.ArgumentTypeError(f"must be one of {_SUITES}, got {text!r}")
    return text


def _shapes(text: str) -> dict[str, Shape]:
    presets = STANDARD | MODELS
    if text == "all":
        return STANDARD
    if text in presets:
        return {text: presets[text]}
    if text.count(",") != 4:
        raise argparse.ArgumentTypeError(f"must be T,H,I,E,K, 'all' or one of {', '.join(presets)}, got {text!r}")
    shape = Shape(*map(_positive, text.split(",")))
    if shape.K > shape.E:
        raise argparse.ArgumentTypeError(f"K must be at most E, got K={shape.K} and E={shape.E}")
    return {text: shape}


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"sizes must be positive integers, got {text!r}")
    return int(text)


def _writable(text: str) -> Path:
    """A path that can be written, found out now and without changing what it holds."""
    path = Path(text)
    try:
        (path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent)).close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {text}: {error.strerror}") from error
    return path


def _chart(text: str) -> Path:
    if Path(text).suffix not in (".svg", ".png"):
        raise argparse.ArgumentTypeError(f"must end in .svg or .png, got {text!r}")
    if not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("needs matplotlib, which moekit's 'plot' extra installs")
    return _writable(text)
