"""Styles for `torch.distributed.tensor.parallel.parallelize_module` that divide a quantized layer, in place."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from .._checks import refuse_type
from .._formats import BLOCKS
from .._quantized import QuantizedTensor
from . import _shards
from ._experts import Experts
from ._linear import Linear
from ._parallel_layers import ColumnParallelLinear, Exchange, ParallelExperts, RowParallelLinear
from ._weight import FrozenWeight

__all__ = ["ColwiseParallel", "ExpertParallel", "RowwiseParallel"]

Cut = Callable[[QuantizedTensor], QuantizedTensor]


class _Style(ParallelStyle):
    _WHOLE: ClassVar[type[Linear | Experts]]
    _PART: ClassVar[type[Linear | Experts]]
    _DEFAULT_LAYOUTS: ClassVar[tuple[Placement, Placement | None]]
    """Of the input and the output. None is that of the input."""

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        self.input_layout = input_layouts or self._DEFAULT_LAYOUTS[0]
        self.output_layout = output_layouts or self._DEFAULT_LAYOUTS[1] or self.input_layout
        self.use_local_output = use_local_output

    def _divide(self, layer: Any, rank: int, ranks: int) -> Cut:
        """Tells the layer which part it has, and returns what cuts that from a weight."""
        raise NotImplementedError

    def _bias_layout(self, bias: Tensor) -> Placement:
        raise NotImplementedError

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        call, layer, rank, ranks = type(self).__name__, module, device_mesh.get_local_rank(), device_mesh.size()
        if type(layer) is not self._WHOLE:
            refuse_type(call, "module", f"a blockscale.nn.{self._WHOLE.__name__}", layer)
        if any(weight.prepared is None for weight in layer._weights.values()):
            raise ValueError(
                f"{call}: module must have its weights, which may be on the CPU, got one that is not loaded"
            )

        def spread(tensor: Tensor, layout: Placement) -> Any:
            return distribute_tensor(tensor.detach(), device_mesh, [layout], src_data_rank=self.src_data_rank)

        for _, scale_name in layer._PROJECTIONS.values():
            if (scale := getattr(layer, scale_name)) is not None:
                setattr(layer, scale_name, spread(scale, Replicate()).to_local())
        cut = self._divide(layer, rank, ranks)
        for name, (bias_name, _) in layer._PROJECTIONS.items():
            weight = layer._weights[name]
            data, scales, scale = (spread(part, Replicate()).to_local() for part in weight.state())
            q = cut(QuantizedTensor(data, scales, weight.format, tensor_scale=scale))
            layer._weights[name] = FrozenWeight.from_quantized(
                call, name, q, len(q.shape), weight.activations, weight.dtype, weight.batch_invariant
            )
            if (bias := getattr(layer, bias_name)) is not None:
                setattr(layer, bias_name, torch.nn.Parameter(spread(bias, self._bias_layout(bias)), bias.requires_grad))
        # A part is not a DTensor, since it may cut a block. Its keys say whose it is, so no rank loads another's.
        layer._state_prefix = f"{call.removesuffix('Parallel').lower()}_{rank}_of_{ranks}_"
        vars(layer)["_exchange"] = Exchange(device_mesh, self.input_layout, self.output_layout, self.use_local_output)
        layer.__class__ = self._PART
        return layer


class ColwiseParallel(_Style):
    """Divides the output features of a `Linear`. By default x is replicated, and the result is `Shard(-1)`."""

    _WHOLE, _PART, _DEFAULT_LAYOUTS = Linear, ColumnParallelLinear, (Replicate(), Shard(-1))

    def _divide(self, layer: Any, rank: int, ranks: int) -> Cut:
        return partial(_shards.rows_of, part=_shards.share(layer.out_features, rank, ranks))

    def _bias_layout(self, bias: Tensor) -> Placement:
        return Shard(0)


class RowwiseParallel(_Style):
    """Divides the input features of a `Linear`. By default x is `Shard(-1)`, and the result is replicated."""

    _WHOLE, _PART, _DEFAULT_LAYOUTS = Linear, RowParallelLinear, (Shard(-1), Replicate())

    def _divide(self, layer: Any, rank: int, ranks: int) -> Cut:
        k, activations = layer.in_features, layer.activations
        own, block = _shards.share(k, rank, ranks), max(BLOCKS[f].columns for f in (layer.format, activations) if f)
        cuts_a_block = any(
            0 < (bound := _shards.share(k, other, ranks).stop) < k and bound % block for other in range(ranks)
        )
        derives_scale = activations == "nvfp4" and layer.activation_scale is None
        layer._gathers = activations is not None and (cuts_a_block or derives_scale)
        # A block that is cut goes to one rank if x is gathered. Otherwise both have it, and pad x with zeros.
        held, given = (
            (_shards.shifted(own, block, k), range(k)) if layer._gathers else (_shards.widened(own, block, k), own)
        )
        layer._margins = (given.start - held.start, held.stop - given.stop)
        return partial(_shards.columns_of, part=held)

    def _bias_layout(self, bias: Tensor) -> Placement:
        return Replicate()


class ExpertParallel(_Style):
    """Divides the experts of an `Experts`. Inputs and result are replicated, or with `Shard(0)` divided by token."""

    _WHOLE, _PART, _DEFAULT_LAYOUTS = Experts, ParallelExperts, (Replicate(), None)

    def _divide(self, layer: Any, rank: int, ranks: int) -> Cut:
        if not _shards.share(layer.num_experts, ranks - 1, ranks):
            raise ValueError(
                f"ExpertParallel: module must have experts left for the last of {ranks} ranks, got {layer.num_experts}"
            )
        own = _shards.share(layer.num_experts, rank, ranks)
        layer._first_expert = own.start
        for _, name in layer._PROJECTIONS.values():
            if (scale := getattr(layer, name)) is not None and scale.dim() == 1:
                setattr(layer, name, _shards.cut(scale, 0, own).clone())
        return partial(_shards.experts_of, part=own)

    def _bias_layout(self, bias: Tensor) -> Placement:
        return Shard(0) if bias.dim() == 2 else Replicate()
