"""The libraries that are timed. Each loads its own copy of a weight and returns a function that multiplies by it."""

import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch

from .._linear import linear
from .._prepared import prepare
from .._quantized import QuantizedTensor

Multiply = Callable[[torch.Tensor, torch.Tensor], object]
"""Takes x and out."""

Load = Callable[[QuantizedTensor, torch.dtype, Sequence[int]], Multiply | None]
"""Takes the weight, the dtype of x and its row counts. Returns None for a format that the library lacks."""

OURS = "blockscale"


def _prepared(q: QuantizedTensor, dtype: torch.dtype, rows: Sequence[int]) -> Multiply:
    w = prepare(q)
    return lambda x, out: linear(x, w, out=out)


def _unprepared(q: QuantizedTensor, dtype: torch.dtype, rows: Sequence[int]) -> Multiply:
    w = q.to(q.device, copy=True)
    return lambda x, out: linear(x, w, out=out)


def _torch(q: QuantizedTensor, dtype: torch.dtype, rows: Sequence[int]) -> Multiply:
    w = q.dequantize(dtype).t()
    return lambda x, out: torch.mm(x, w, out=out)


def _humming(q: QuantizedTensor, dtype: torch.dtype, rows: Sequence[int]) -> Multiply | None:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    configs: dict[str, dict[str, object]] = {
        "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"},
        "mxfp4": {"quant_method": "mxfp4"},
        "mxfp8": {"quant_method": "modelopt", "quant_algo": "mxfp8"},
        "fp8_128x128": {"quant_method": "fp8", "weight_block_size": (128, 128)},
    }
    if q.format not in configs:
        return None
    n, k = q.shape
    with q.device:
        layer = HummingLayer(n, k, configs[q.format], pad_n_to_multiple=256, pad_k_to_multiple=128, torch_dtype=dtype)
    parts = {"weight": q.data, "weight_scale": q.scales, "weight_scale_inv": q.scales, "weight_scale_2": q.tensor_scale}
    for name, parameter in layer.named_parameters():
        parameter.data.copy_(torch.as_tensor(parts[name]).view(parameter.dtype))
    layer.transform()
    # Its own default kernels, but only those for these row counts: compiling them all takes far longer.
    intervals = get_heuristics_config(layer.humming_config)
    tuning = json.dumps([entry for entry in intervals if any(entry[0] < m <= entry[1] for m in rows)])
    return lambda x, out: layer(x, outputs=out, tuning_config=tuning)


CONTENDERS: dict[str, Load] = {OURS: _prepared, "unprepared": _unprepared, "torch": _torch, "humming": _humming}


def available(device: torch.device) -> list[str]:
    has_humming = device.type == "cuda" and find_spec("humming") is not None
    return [name for name in CONTENDERS if name != "humming" or has_humming]
