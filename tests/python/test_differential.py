"""A quick share of the seeded differential test, and proof that it sees each kind of fault.

`python tests/python/differential --help` shows how to run any number of cases, or one alone.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from differential.case import Case
from grouped_oracle import bits
from oracle import like, raw

import blockscale as bs

SEEDS_IN_A_TEST = 40


def failures(seeds, device):
    for seed in seeds:
        case = Case(seed, device)
        try:
            case.run()
        except (AssertionError, TypeError, ValueError) as error:
            rerun = f"python tests/python/differential --device {device} --first {seed} --cases 1"
            yield f"{case}\n    {error}\n    {rerun}"


@pytest.mark.parametrize("first", range(0, 12 * SEEDS_IN_A_TEST, SEEDS_IN_A_TEST))
def test_seeded_cases(first, device):
    found = list(failures(range(first, first + SEEDS_IN_A_TEST), device))
    assert not found, "\n".join(found)


def _first(tensor):
    return bits(tensor)[(slice(1),) * tensor.dim()]


def _drop_a_term(call, x, w, **keywords):
    if isinstance(x, torch.Tensor):
        x = x.clone()
        x[..., -1:] = 0
    return call(x, w, **keywords)


def _spoil(change):
    """A fault that calls `change(result, x)` afterwards, if the result is a tensor."""

    def fault(call, x, *arguments, **keywords):
        y = call(x, *arguments, **keywords)
        if isinstance(y, torch.Tensor) and y.numel():
            change(y, x)
        return y

    return fault


def _change_a_code(call, *arguments, **keywords):
    q = call(*arguments, **keywords)
    if isinstance(q, bs.QuantizedTensor) and (keywords.get("out_format") or "scale_layout" in keywords):
        _first(raw(q.data)).bitwise_xor_(1)
    return q


def _scale_w(call, x, w, **keywords):
    is_plain = isinstance(w, bs.QuantizedTensor) and w.tensor_scale is None
    return call(x, like(w, tensor_scale=1 + 2**-9) if is_plain else w, **keywords)


# The function to spoil, how, and what a case must then say.
FAULTS = {
    "a dropped term": ("linear", _drop_a_term, "result out of bounds"),
    "a slightly wrong scale": ("linear", _scale_w, "result out of bounds"),
    "an element left unwritten": ("moe", _spoil(lambda y, _: _first(y).fill_(-1)), "result out of bounds"),
    "a wrong sign": ("grouped_wgrad", _spoil(lambda y, _: y[:, -1, -1].neg_()), "result out of bounds"),
    "rows of no expert": ("grouped_linear", _spoil(lambda y, _: y.nan_to_num_()), "rows of no expert"),
    "a write before out": (
        "linear",
        _spoil(lambda y, _: y.as_strided((1,), (1,), y.storage_offset() - 1).zero_()),
        "bytes around out",
    ),
    "a write before a new result": (
        "linear",
        _spoil(lambda y, _: y.as_strided((1,), (1,), y.storage_offset() - 1).zero_()),
        "outside its tensors",
    ),
    "a changed input": ("moe", _spoil(lambda _, x: _first(x).bitwise_xor_(1)), "input x was changed"),
    "a code of a quantizer": ("quantize", _change_a_code, "codes differ"),
    "a code of an ending": ("linear", _change_a_code, "code is not the nearest"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found(name, monkeypatch):
    function, fault, message = FAULTS[name]
    call = getattr(bs, function)
    monkeypatch.setattr(bs, function, lambda *arguments, **keywords: fault(call, *arguments, **keywords))
    seeds = (seed for seed in range(1000) if Case(seed, "cpu").operation.startswith(function))
    assert any(message in failure for failure in failures(seeds, "cpu"))


def test_the_script_sums_up_its_cases():
    command = [sys.executable, Path(__file__).parent / "differential", "--cases", "5", "--jobs", "2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.match(r"5 cases in \d+ s: 0 failed", result.stdout)
