"""Times the algorithms of a call, and keeps the winner."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from timeit import timeit
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._algorithms import Algorithm, algorithms
from ._linear import Activations, Weight, _ask, grouped_linear, linear
from ._native import native
from ._operands import new_workspace
from ._quantized import QuantizedTensor
from .bench import timing

Operand = TypeVar("Operand", Tensor, QuantizedTensor)

BEST_ESTIMATED = 20
BEST_OF_EACH_FAMILY = {"cuda": 3, "cublaslt": 8, "cutlass": 8}
FINALISTS = 3
HOPELESS = 1.25
"""Times the best of the first round."""
LEAST_GAIN = 1.01
"""Less is noise, and no reason to leave the default."""
MOST_COPIES = 128
MOST_COPIED_BYTES = 1e9
MOST_FLOPS_A_LAP = {"cuda": 400e9, "cpu": 1e9}
STEADY_SECONDS = 5e-3
"""On the CPU, one lap that takes this long is enough for the first round."""


def _twin(operand: Operand) -> Operand:
    """A copy with the same strides and alignment, on which the algorithms depend."""
    if isinstance(operand, QuantizedTensor):
        return QuantizedTensor(
            _twin(operand.data),
            _twin(operand.scales),
            operand.format,
            tensor_scale=operand.tensor_scale,
            scale_layout=operand.scale_layout,
            offsets=operand.offsets,
        )
    bits = operand.view(torch.uint8) if operand.element_size() == 1 else operand
    span = 1 + sum((size - 1) * stride for size, stride in zip(bits.shape, bits.stride(), strict=True))
    shift = bits.data_ptr() % 256 // bits.element_size()
    buffer = bits.new_empty(shift + span)
    buffer[shift:] = bits.as_strided((span,), (1,))
    return buffer.as_strided(bits.shape, bits.stride(), shift).view(operand.dtype)


def _rotation(x: Activations, w: Weight, is_grouped: bool) -> list[Weight]:
    """Enough copies of the weight that each has left the caches by its next turn, while that time matters."""
    rows = x.shape[:-1].numel()
    read_bytes = w.nbytes * (min(rows / w.shape[0], 1) if is_grouped else 1)
    flops = 2 * rows * w.shape[-2:].numel()
    most = min(MOST_COPIES, MOST_COPIED_BYTES / w.nbytes, MOST_FLOPS_A_LAP[w.device.type] / flops)
    count = int(min(timing.ROTATED_BYTES / read_bytes + 1, most))
    return [w, *(_twin(w) if isinstance(w, QuantizedTensor) else w.to(w.device) for _ in range(count - 1))]


def _shortlist(found: list[Algorithm]) -> list[Algorithm]:
    """Estimates compare the kernels of a family better than they compare families."""
    if found[0].backend == "cpu":
        return [name for name in found if name != "reference"]
    seen: Counter[object] = Counter()
    kept = []
    for rank, name in enumerate(found):
        family = name.split("_")[0], *(part in name for part in ("_swapped", "_folded", "_then_pass"))
        seen[family] += 1
        if rank < BEST_ESTIMATED or seen[family] <= BEST_OF_EACH_FAMILY[name.backend]:
            kept.append(name)
    return kept


def _race(names: list[Algorithm], measure: Callable[[Algorithm, bool], float]) -> dict[Algorithm, float]:
    """A quick round, and then the first name and the leaders there and back, so that a drifting clock favours none."""
    rough = {name: measure(name, True) for name in names}
    leaders = sorted(rough, key=rough.__getitem__)[:FINALISTS]
    finalists = list(dict.fromkeys([names[0], *(n for n in leaders if rough[n] < HOPELESS * rough[leaders[0]])]))
    times = dict.fromkeys(finalists, 0.0)
    for name in (*finalists, *reversed(finalists)):
        times[name] += measure(name, False) / 2
    return times


def time_algorithms(x: Activations, w: Weight, bias: Tensor | None = None, **keywords: Any) -> dict[Algorithm, float]:
    """Microseconds a call for the default, and then for the best few. It writes to none of its arguments."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("tune: the stream must not be capturing a CUDA graph, because timing waits for it")
    if (named := keywords.pop("algorithm", None)) is not None:
        raise ValueError(f"tune: algorithm must be left for it to choose, got {named!r}")
    found: list[Algorithm] = algorithms(x, w, bias, **keywords)
    if 0 in (*x.shape, *w.shape):
        raise ValueError(f"tune: x and w must not be empty, got shapes {list(x.shape)} and {list(w.shape)}")
    if (given := keywords.pop("workspace", None)) is not None:
        least = min(name.workspace_bytes for name in found)
        if given.nbytes < least:
            raise ValueError(f"tune: workspace must hold at least {least} bytes, got {given.nbytes}")
        found = [name for name in found if name.workspace_bytes <= given.nbytes]
    names = _shortlist(found)

    bounds = keywords.get("offsets"), keywords.get("counts"), getattr(x, "offsets", None)
    is_grouped = any(tensor is not None for tensor in bounds)
    if not is_grouped:
        keywords = {key: value for key, value in keywords.items() if key not in ("offsets", "counts", "expected_rows")}
    run: Callable[..., Any] = grouped_linear if is_grouped else linear
    on_gpu = w.device.type == "cuda"
    with torch.no_grad(), torch.cuda.device(w.device if on_gpu else -1):
        out = keywords.pop("out", None)
        keywords["workspace"] = new_workspace(max(16, *(name.workspace_bytes for name in names)), w.device)
        if keywords.get("out_format") is None:
            keywords["out"] = run(x, w, bias, algorithm=names[0], **keywords) if out is None else _twin(out)
        weights = _rotation(x, w, is_grouped)

        def measure(name: Algorithm, is_rough: bool) -> float:
            calls = [partial(run, x, copy, bias, algorithm=name, **keywords) for copy in weights]
            if on_gpu:
                return timing.in_graph(calls, microseconds=0, replays=3) if is_rough else timing.in_graph(calls)
            if is_rough and (seconds := sum(timeit(call, number=1) for call in calls)) > STEADY_SECONDS:
                return 1e6 * seconds / len(calls)
            return timing.eager(calls, w.device)

        return _race(names, measure)


def keep_winner(
    times: dict[Algorithm, float], x: Activations, w: Weight, bias: Tensor | None = None, **keywords: Any
) -> Algorithm:
    default, best = next(iter(times)), min(times, key=times.__getitem__)
    winner = best if times[default] > LEAST_GAIN * times[best] else default
    _ask(native.remember_algorithm, x, w, bias, **{**keywords, "algorithm": winner})
    winner.is_tuned = True
    return winner


def tune(x: Activations, w: Weight, bias: Tensor | None = None, **keywords: Any) -> Algorithm:
    """Times the algorithms of the same call to `linear` or `grouped_linear`, and returns the quickest.

    That is then the default for calls of these sizes, formats and layouts, in later processes too. Nothing is written
    to `out` or `workspace`, and only algorithms that fit the latter take part.
    """
    return keep_winner(time_algorithms(x, w, bias, **keywords), x, w, bias, **keywords)
