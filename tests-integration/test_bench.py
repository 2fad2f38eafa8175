import json
import sys
from xml.etree import ElementTree

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import moekit
from moekit.bench import check, layer, layout, measure, peers
from moekit.bench.workload import Settings, Shape
from moekit.cli import main


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command with these words, on the CPU unless they say otherwise, and returns the JSON that it saved."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOEKIT_TARGET", "")  # so that what --kernels sets is undone

    def run(words=""):
        main(["bench", *words.split(), "--json", "results.json", *["--device", "cpu"] * ("--device" not in words)])
        return json.loads((tmp_path / "results.json").read_text())

    return run


def rows(saved, **wanted):
    return [row for row in saved["results"] if wanted.items() <= row.items()]


def test_default_compares_the_layer_with_the_bound_and_each_peer(bench, capsys):
    saved = bench()
    assert {"format": 1, "device": "CPU", "kernels": "reference", "dtype": "bf16"}.items() <= saved.items()
    for op in ("training step", "forward"):
        timed = rows(saved, suite="layer", case="qwen3-30b", op=op, baseline="bound")
        assert [row["implementation"] for row in timed] == ["moekit", "torch", "transformers", "bound"]
        assert [row["ratio"] for row in timed] == pytest.approx(
            [row["time_us"] / timed[-1]["time_us"] for row in timed]
        )
    printed = capsys.readouterr()
    assert "on the CPU" in printed.out and "first step" in printed.out
    assert "checking" in printed.err and "checking" not in printed.out


def test_options_reach_the_layer(bench, monkeypatch):
    seen, experts = set(), moekit.experts

    def spy(x, gate_up, down, ids, weights):
        seen.add((x.shape, x.dtype, down.shape, gate_up.mT.is_contiguous(), ids.shape))
        return experts(x, gate_up, down, ids, weights)

    monkeypatch.setattr(moekit, "experts", spy)
    saved = bench("--shape 9,24,8,11,3 --tokens 2 --dtype fp32 --transposed --routing skewed --peers none")
    assert seen == {((2, 24), torch.float32, (11, 24, 8), True, (2, 3))}
    assert {row["implementation"] for row in saved["results"]} == {"moekit", "bound"}


@pytest.mark.parametrize(
    ("suite", "baseline", "op"),
    [
        ("decode", "floor", "T=8"),
        ("routing", "torch", "top_k backward"),
        ("permute", "floor", "padded_scatter backward"),
        ("gemm", "torch", "weight gradient"),
        ("reduce", "floor", "fp16 to e4m3, scaled"),
    ],
)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_package_suites_put_a_baseline_beside_every_op(bench, suite, baseline, op, where, monkeypatch):
    fit = Settings.fit
    monkeypatch.setattr(Settings, "fit", lambda self, **sizes: fit(self._replace(device=torch.device("cpu")), **sizes))
    saved = bench(f"{suite} --device {where}")
    assert rows(saved, op=op, implementation="moekit")
    assert all(row["suite"] == suite and row["baseline"] == baseline and row["ratio"] > 0 for row in saved["results"])


@pytest.mark.slow
def test_the_model_suite_switches_each_model_between_implementations(bench, monkeypatch):
    gates, experts = set(), moekit.experts
    monkeypatch.setattr(moekit, "experts", lambda *a, **k: gates.add(k["gate"]) or experts(*a, **k))
    saved = bench("model")
    assert gates == {moekit.Gate(), moekit.Gate("silu", 1.702, 1.0, 7.0, interleaved=True)}
    for case in "qwen3-30b", "gpt-oss-20b":
        for op in "training step", "generate 1 x 16", "generate 16 x 16":
            ours, theirs = rows(saved, suite="model", case=case, op=op, baseline="transformers")
            assert (ours["implementation"], theirs["implementation"]) == ("moekit", "transformers")
            assert ours["ratio"] == pytest.approx(ours["time_us"] / theirs["time_us"])
        note = rows(saved, case=case, op="training step")[0]["note"]
        assert float(note.split()[4]) < 2, note


def test_the_gates_suite_compares_each_variant_with_swiglu(bench):
    timed = rows(bench("gates"), suite="gates", op="training step", baseline="swiglu")
    assert {"clamped", "geglu", "relu2", "gpt-oss"} < {row["implementation"] for row in timed}
    assert [row["ratio"] for row in timed] == pytest.approx([row["time_us"] / timed[0]["time_us"] for row in timed])


def test_the_lora_suite_times_peft_on_both_implementations(bench, monkeypatch):
    merges, baddbmm = [], torch.baddbmm
    monkeypatch.setattr(torch, "baddbmm", lambda *a, **k: merges.append(a) or baddbmm(*a, **k))
    assert [row["implementation"] for row in bench("lora --peers none")["results"]] == ["moekit"]
    in_the_check = len(merges)
    timed = rows(bench("lora"), suite="lora", rank=16, baseline="transformers")
    assert [row["implementation"] for row in timed] == ["moekit", "transformers"] and len(merges) > 2 * in_the_check


@pytest.mark.parametrize("suite", ["model", "lora"])
def test_a_model_whose_experts_are_wrong_fails_the_run(bench, suite, monkeypatch):
    experts = moekit.experts
    monkeypatch.setattr(moekit, "experts", lambda *a, **k: experts(*a, **k) * 1.125)
    with pytest.raises(SystemExit, match="the output differs"):
        bench(suite)


@pytest.mark.parametrize(("suite", "package", "extra"), [("model", "transformers", "hf"), ("lora", "peft", "lora")])
def test_a_suite_without_its_package_names_the_extra(bench, suite, package, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match="2"):
        bench(suite)
    assert f"'{extra}' extra" in capsys.readouterr().err


@pytest.mark.gpu
def test_memory_counts_neither_inputs_nor_results():
    x = torch.zeros(2**17, device="cuda", requires_grad=True)  # half a MiB
    assert measure.memory_mib(lambda: x.exp().neg().neg()) == (0.5, 1.0)


def test_a_wrong_gradient_fails_the_run_and_keeps_earlier_results(bench, monkeypatch, tmp_path):
    experts = moekit.experts
    monkeypatch.setattr(moekit, "experts", lambda x, *rest: experts(x.detach() + (x - x.detach()) * 1.125, *rest))
    with pytest.raises(SystemExit, match="the gradient of x differs"):
        bench("gemm layer")
    assert rows(json.loads((tmp_path / "results.json").read_text()), suite="gemm", case="geometric mean")


@pytest.mark.parametrize("fault", [0, torch.nan, torch.inf])
def test_check_sees_one_wrong_row_among_many(fault):
    want = torch.randn(5000, 64) * 1e-6
    got = want.bfloat16()
    check.check("y", got, want)
    got[1234] = fault
    with pytest.raises(check.WrongResult, match="1 of 5000 rows"):
        check.check("y", got, want)


def test_a_peer_that_cannot_run_is_reported(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.models.qwen3_moe.modeling_qwen3_moe", None)
    monkeypatch.setitem(peers.PEERS, "torch", lambda x, *rest: lambda: x)
    saved = bench()
    ((missing,), (wrong,)) = rows(saved, implementation="transformers"), rows(saved, implementation="torch")
    assert "ModuleNotFoundError" in missing["note"] and "its output differs" in wrong["note"]
    assert rows(saved, implementation="moekit", op="forward")


@pytest.mark.parametrize("shape", [Shape(64, 8, 4, 16, 2), Shape(50, 8, 4, 7, 3), Shape(1, 8, 4, 16, 2)])
def test_the_bound_counts_exactly_the_layers_work(shape):
    T, H, I, E, K = shape
    settings = Settings(torch.device("cpu"), "fp32", "uniform", False, {}, [])
    step, forward, share = layer.bound(settings, shape, torch.ones(E, 2 * I, H), torch.ones(E, H, I))
    for call, products in ((step, 9), (forward, 3)):
        with FlopCounterMode(display=False) as counter:
            call()
        assert counter.get_total_flops() * share == pytest.approx(2 * products * T * K * H * I)


def test_the_floor_counts_only_rows_that_are_read():
    ids = torch.tensor([[1, 0], [-1, -1], [1, -1], [1, -1]])
    rows = layout.Layout.of(ids, room=torch.tensor([3, 2]))
    assert rows.row_of_slot.tolist() == [[3, 0], [-1, -1], [4, -1], [-1, -1]]
    assert (rows.gather_traffic(), rows.scatter_traffic(), rows.scatter_backward_traffic()) == (2 + 5, 3 + 4, 2 + 3 + 5)


def test_chart_shows_each_ratio(bench, tmp_path):
    saved = bench("--shape mixtral olmoe --peers torch --chart chart.svg")
    ElementTree.parse(tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    assert "mixtral" in drawn and "olmoe" in drawn
    assert all(f"{row['ratio']:.2f}" in drawn for row in rows(saved, implementation="moekit", baseline="bound"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gem", "must be one of layer, "),
        ("--shape qwen", "qwen3-30b"),
        ("--shape 8,8,8,8", "must be T,H,I,E,K"),
        ("--shape 8,8,x,8,2", "positive integers, got 'x'"),
        ("--shape 8,8,8,2,3", "K must be at most E"),
        ("--tokens 0", "positive integers"),
        ("--json missing/results.json", "cannot write missing/results.json"),
        ("--json .", "cannot write ."),
        ("--chart chart.txt", ".svg or .png"),
        ("--chart missing/chart.png", "cannot write"),
        ("gemm --chart chart.png", "draws the layer suite"),
    ],
)
def test_bad_arguments_stop_before_the_run(bench, words, message, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        bench(words)
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out and not list(tmp_path.iterdir())


def test_chart_without_matplotlib_names_the_extra(bench, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit):
        bench("--chart chart.png")
    assert "'plot' extra" in capsys.readouterr().err
