"""Between stacked experts, as `moe` takes them, and the linear layer for each expert that checkpoints have."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._formats import BLOCKS
from .._quantized import QuantizedTensor
from ._layer import bias_name, input_scale_name
from ._scales import for_each_row, in_blocks

_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_OTHER_NAMES = {"mlp1_weight": "gate_up_proj", "mlp2_weight": "down_proj"}
_EXPERT = re.compile(r"(?P<owner>.*\.|)(?P<expert>\d+)\.(?P<projection>gate_proj|up_proj|down_proj)\.weight")


class Weight(NamedTuple):
    """A quantized matrix or a stack of them, with what belongs to it."""

    name: str
    q: QuantizedTensor
    activations: str | None = None
    input_scale: Tensor | None = None
    bias: Tensor | None = None


def matrix_names(stack: str) -> list[str]:
    """Of the one or two matrices that each expert has in this stack. `{}` stands for the expert's number."""
    owner, dot, leaf = stack.removesuffix(".weight").rpartition(".")
    leaf = _OTHER_NAMES.get(leaf, leaf)
    return [f"{owner}{dot}{{}}.{projection}.weight" for projection in _PROJECTIONS.get(leaf, [leaf])]


def place_in_stack(matrix: str) -> tuple[str, int, int] | None:
    """For an expert's gate, up or down weight: the name of its stack, the expert, and which half of the rows it is."""
    if not (match := _EXPERT.fullmatch(matrix)):
        return None
    stack = next(stack for stack, projections in _PROJECTIONS.items() if match["projection"] in projections)
    return match["owner"] + stack, int(match["expert"]), _PROJECTIONS[stack].index(match["projection"])


def _by_expert_and_half(q: QuantizedTensor, halves: int) -> QuantizedTensor:
    """As `[E, halves, N / halves, K]`, with linear scales."""
    q, tensor_scale = q.with_scale_layout("linear").to("cpu"), None
    if q.tensor_scale is not None:
        tensor_scale = torch.as_tensor(q.tensor_scale, dtype=torch.float32).cpu().expand(*q.shape[:2], 1)
    q = for_each_row(q)
    data, scales = (part.unflatten(1, (halves, -1)) for part in (q.data.view(torch.uint8), q.scales))
    tensor_scale = None if tensor_scale is None else tensor_scale.unflatten(1, (halves, -1))
    q = QuantizedTensor(data, scales, q.format, tensor_scale=tensor_scale)
    return in_blocks(q) if q.format == "fp8_1x128" else q  # Blocks now start again in the up rows.


def bias_by_expert(stack: Weight) -> Tensor | None:
    shape = stack.q.shape[:2]
    if stack.bias is not None and stack.bias.shape not in (shape, shape[1:]):
        raise ValueError(f"save: {bias_name(stack.name)} must have shape {list(shape)}, got {list(stack.bias.shape)}")
    return None if stack.bias is None else stack.bias.expand(shape)


def split(stack: Weight, names: Sequence[str] | None = None) -> Iterator[list[Weight]]:
    """The matrices of one expert at a time. They are copies, so that none keeps the whole stack in memory."""
    names, shape, scale = names or matrix_names(stack.name), stack.q.shape, stack.input_scale
    if not shape.numel() or shape[1] % len(names):
        needed = "[E, 2I, K]" if len(names) == 2 else "[E, N, K]"
        raise ValueError(f"save: {stack.name} must be {needed} and not empty, got {list(shape)}")
    if stack.q.offsets is not None:
        raise ValueError(f"save: {stack.name} must not have offsets")
    if scale is not None and scale.numel() not in (1, shape[0]):
        raise ValueError(f"save: {input_scale_name(stack.name)} must be 1 or {shape[0]} values, got {scale.numel()}")
    q, bias = _by_expert_and_half(stack.q, len(names)), bias_by_expert(stack)

    def matrix(expert: int, half: int) -> Weight:
        data, scales = (part[expert, half].clone() for part in (q.data, q.scales))
        tensor_scale = q.tensor_scale[expert, half] if isinstance(q.tensor_scale, Tensor) else None
        return Weight(
            names[half].replace("{}", str(expert)),
            QuantizedTensor(data, scales, q.format, tensor_scale=tensor_scale),
            stack.activations,
            None if scale is None else scale.flatten().expand(shape[0])[expert],
            None if bias is None else bias[expert].chunk(len(names))[half].clone(),
        )

    for expert in range(shape[0]):
        yield [matrix(expert, half) for half in range(len(names))]


def join(matrices: Sequence[QuantizedTensor], experts: int) -> QuantizedTensor:
    """The rows of `matrices`, one after another, as `[E, N, K]`. No value changes."""
    rows = matrices[0].shape[0]
    is_cut = len(matrices) > experts and rows % BLOCKS[matrices[0].format].rows
    parts = [q.with_scale_layout("linear") for q in matrices]
    if is_cut or len({q.format for q in parts}) > 1:  # No block may have both gate and up rows.
        parts = [for_each_row(q) for q in parts]
    data = torch.cat([q.data.view(torch.uint8) for q in parts])
    scales = torch.cat([q.scales if q.scales.dtype == torch.float32 else q.scales.view(torch.uint8) for q in parts])
    tensor_scale = None
    if any(q.tensor_scale is not None for q in matrices):
        given = (1.0 if q.tensor_scale is None else q.tensor_scale for q in matrices)
        each = [torch.as_tensor(scale, dtype=torch.float32, device=data.device).expand(rows, 1) for scale in given]
        tensor_scale = torch.cat(each).unflatten(0, (experts, -1))
        if (tensor_scale == tensor_scale[:, :1]).all():
            tensor_scale = tensor_scale[:, :1].clone()
    data, scales = (part.unflatten(0, (experts, -1)) for part in (data, scales))
    return QuantizedTensor(data, scales, parts[0].format, tensor_scale=tensor_scale)


def join_biases(biases: Sequence[Tensor], experts: int) -> Tensor:
    return torch.cat(list(biases)).view(experts, -1)


def join_input_scales(scales: Sequence[Tensor], experts: int) -> Tensor:
    """Gate and up share their input, and the larger scale."""
    return torch.stack(list(scales)).view(experts, -1).amax(1)


def stack_experts(tensors: Mapping[str, Tensor | QuantizedTensor]) -> dict[str, Tensor | QuantizedTensor]:
    """`tensors`, with the quantized `<owner>.<number>.{gate,up,down}_proj.weight` stacked as `moe` takes them.

    The stacks are `<owner>.gate_up_proj` and `<owner>.down_proj`. Biases and input scales follow their weights.
    """
    result = dict(tensors)
    counts: dict[str, int] = defaultdict(int)
    for name, value in result.items():
        if isinstance(value, QuantizedTensor) and (place := place_in_stack(name)):
            counts[place[0]] = max(counts[place[0]], place[1] + 1)

    for stack, experts in counts.items():
        matrices: dict[str, QuantizedTensor] = {}
        for name in (name.replace("{}", str(expert)) for expert in range(experts) for name in matrix_names(stack)):
            if not isinstance(q := result.pop(name, None), QuantizedTensor):
                raise ValueError(f"stack_experts: {name} must be quantized like the rest of {stack}, got {type(q)}")
            first = next(iter(matrices.values()), q)
            if q.shape != first.shape or not (q.format == first.format or q.format[:3] == first.format[:3] == "fp8"):
                raise ValueError(f"stack_experts: {name} must be like the rest of {stack}, {first}, got {q}")
            matrices[name] = q
        result[stack] = join(list(matrices.values()), experts)
        for name_of, joined in ((bias_name, join_biases), (input_scale_name, join_input_scales)):
            found = [result.pop(name_of(name), None) for name in matrices]
            if len(known := [value for value in found if isinstance(value, Tensor)]) == len(found):
                result[name_of(stack)] = joined(known, experts)
            elif known:
                raise ValueError(f"stack_experts: {name_of(stack)} needs {len(found)} tensors, got {len(known)}")
    return result
