"""The search for slow cases: that it checks what it times, and finds what it is meant to."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from blockscale.bench import contenders
from blockscale.bench.cases import TUNED_SHAPES, UNTUNED_SHAPES
from blockscale.bench.corners import operations, plan, report
from blockscale.bench.corners.run import COLUMNS, Sweep
from blockscale.bench.experts import contenders as expert_contenders
from blockscale.bench.experts.routing import TUNED_MODELS
from blockscale.bench.timing import Queue

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "corners.py"


def sweep(operation, rows=(1, 9)):
    series = next(one for one in plan.all_series([plan.TINY_NETWORK], []) if one.operation == operation)
    cpu = torch.device("cpu")
    return Sweep(operations.Setting(cpu, rows), {}, 0, float("inf"), Queue(cpu)).run(series)


def test_the_script_times_every_operation_and_reports(device, tmp_path):
    def script(*arguments):
        done = subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    path = tmp_path / "corners.csv"
    options = "--models tiny --rows 1 33 --formats nvfp4 fp8_1x128:fp8_128x128 mxfp8:mxfp8 --alternatives 1"
    script("run", path, "--device", device, *options.split(), "--keywords", "approximate", "--gigabytes", "1")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [row for row in rows if row["failure"] or not float(row["us"]) > 0] == []
    assert {row["operation"] for row in rows} == set(plan.OPERATIONS)
    linear = [row for row in rows if row["operation"] == "linear"]
    assert all(row["algorithm"] and row["torch"] and row["keywords_us"] and row["alternatives"] for row in linear)
    assert f"Of {len(rows)} cases" in script("report", path)


def test_the_shapes_are_new_and_each_is_swept_once():
    used = TUNED_SHAPES + UNTUNED_SHAPES
    series = plan.all_series(plan.NETWORKS, used)
    dense = [(one.pairing, one.n, one.k) for one in series if one.operation == "linear"]
    assert len({one.model for one in series}) == 10
    assert len(dense) == len(set(dense))
    assert not {shape[1:] for shape in dense} & set(used)
    assert not {one.experts[1:] for one in series if one.experts} & {model[1:] for model in TUNED_MODELS}


@pytest.mark.parametrize(
    ("operation", "module", "name"),
    [
        ("linear", contenders, "linear"),
        ("grouped_linear", expert_contenders, "grouped_linear"),
        ("moe", expert_contenders, "moe"),
        ("grouped_wgrad", operations, "grouped_wgrad"),
    ],
)
def test_a_wrong_result_has_no_time(monkeypatch, operation, module, name):
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments, **keywords: right(*arguments, **keywords).mul_(1.05))
    assert [("us" in row, row["failure"][:5]) for row in sweep(operation)] == [(False, "WRONG")] * 2


def test_no_output_outweighs_the_others_in_the_check():
    series = next(one for one in plan.all_series([plan.TINY_NETWORK], []) if one.operation == "linear")
    y = operations.Dense(series, operations.Setting(torch.device("cpu"), [1])).trial(1, 1).calls[0]().float()
    assert y.abs().max() < 5 * y.std()


@pytest.mark.parametrize(
    ("operation", "module"), [("linear", contenders), ("grouped_linear", expert_contenders), ("moe", expert_contenders)]
)
def test_batch_invariant_calls_get_weights_with_no_hint_for_an_mx_x(monkeypatch, operation, module):
    right, seen = getattr(module, operation), set()

    def call(x, w, *rest, batch_invariant=False, **keywords):
        seen.add((batch_invariant, w.activations, keywords.get("activations") or x.format))
        return right(x, w, *rest, **keywords)

    monkeypatch.setattr(module, operation, call)
    every, cpu = plan.all_series([plan.TINY_NETWORK], []), torch.device("cpu")
    series = next(one for one in every if one.operation == operation and one.pairing.activations == "mxfp8")
    Sweep(operations.Setting(cpu, [2]), {"batch_invariant": True}, 0, float("inf"), Queue(cpu)).run(series)
    assert seen == {(False, "mxfp8", "mxfp8"), (True, None, "mxfp8")}


def test_a_case_that_fails_leaves_the_others(monkeypatch):
    right = contenders.linear
    monkeypatch.setattr(contenders, "linear", lambda x, *rest, **keywords: right(x[:4], *rest, **keywords))
    failed, timed = sweep("linear", rows=[9, 1])
    assert failed["failure"].startswith("ValueError: linear")
    assert timed["us"] > 0


def row(m, us, limit, **others):
    given = {"formats": "nvfp4", "N": 4096, "K": 4096, "MB": 9, "M": m, "us": us, "limit": limit, **others}
    return dict.fromkeys(COLUMNS, "") | {name: str(value) for name, value in given.items()}


def found(findings):
    return [(int(finding.row["M"]), round(finding.factor, 2)) for finding in findings]


def test_the_findings():
    rows = [row(1, 10, 3.9), row(2, 10, 4.1), row(3, 10, 1, MB=7.9), row(4, 10, 1, K=4160)]
    assert found(report.under_the_limit(rows)) == [(1, 2.56)]

    rows = [row(1, 10.6, 1, cublas=12, deepgemm=10), row(2, 10.4, 1, cublas=10), row(3, 20, 1, torch=10)]
    rows += [row(4, 20, 1, humming=10), row(5, 20, 1, humming=10, formats="mxfp8 x mxfp4")]
    assert found(report.behind_a_peer(rows)) == [(1, 1.06), (4, 2)]

    rows = [row(128, 26, 10), row(16, 10, 5), row(256, 64, 20), row(17, 99, 5, layer="another")]
    assert found(report.steps(rows)) == [(128, 1.3)]

    rows = [row(1, 12, 1, alternatives="a=11 b=10"), row(2, 9, 1, alternatives="a=10"), row(3, 9, 1)]
    assert found(report.untuned_gaps(rows)) == [(1, 1.2), (2, 1)]
