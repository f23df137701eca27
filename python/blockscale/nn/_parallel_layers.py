"""Layers that each hold one rank's part of a weight. DTensor does the communication, forward and backward."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._formats import NVFP4_LARGEST
from ._experts import Experts
from ._linear import Linear
from ._module import autocast


class Exchange(NamedTuple):
    """How a layer's input and output are spread over a mesh of one axis."""

    mesh: DeviceMesh
    input_layout: Placement
    output_layout: Placement
    use_local_output: bool

    def spread(self, local: Tensor, layout: Placement, width: int | None = None) -> DTensor:
        """`width` is the size of the whole last axis, which the ranks need not share evenly."""
        if not isinstance(layout, Shard):
            return DTensor.from_local(local, self.mesh, [layout])
        layout = Shard(layout.dim % local.dim())
        if width is None or layout.dim != local.dim() - 1:
            return DTensor.from_local(local, self.mesh, [layout])
        whole = torch.empty((*local.shape[:-1], width), device="meta")
        return DTensor.from_local(local, self.mesh, [layout], shape=whole.shape, stride=whole.stride())

    def take(self, x: Tensor, layout: Placement, width: int | None = None) -> Any:
        x = x if isinstance(x, DTensor) else self.spread(x, self.input_layout, width)
        return _local_input(x.redistribute(self.mesh, [layout]))

    def arrange(self, y: DTensor) -> DTensor:
        return y.redistribute(self.mesh, [self.output_layout])

    def give(self, y: Any) -> Any:
        return y.to_local() if self.use_local_output else y


def _local_input(tensor: Any) -> Any:
    """Each rank finds only part of the gradient of a tensor that all of them use."""
    if tensor is None:
        return None
    return tensor.to_local(grad_placements=[Partial()] if tensor.placements[0].is_replicate() else None)


class ColumnParallelLinear(Linear):
    """Computes some of the output features."""

    _exchange: Exchange

    def forward(self, input: Tensor) -> Any:
        exchange = self._exchange
        x = exchange.take(autocast(input), Replicate(), self.in_features)
        y = self._run(x, _local_input(self.bias), self.activation_scale, x.dtype)
        return exchange.give(exchange.arrange(exchange.spread(y, Shard(-1), self.out_features)))


class RowParallelLinear(Linear):
    """Multiplies some of the input features. The ranks' results are added in fp32, and then the bias."""

    _exchange: Exchange
    _gathers: bool
    """Whether quantizing x takes other ranks' features: those in the same block, or for a scale, all of them."""
    _margins: tuple[int, int]
    """The features that the weight has before and after those of the local x. They are negative if x is gathered."""

    def forward(self, input: Tensor) -> Any:
        exchange, scale = self._exchange, self.activation_scale
        x = exchange.take(autocast(input), Replicate() if self._gathers else Shard(input.dim() - 1), self.in_features)
        if self.activations == "nvfp4" and scale is None:
            largest = x.detach().abs().nan_to_num(0, 0).amax(-1, keepdim=True).float()
            scale = (largest / torch.full_like(largest, NVFP4_LARGEST)).clamp(min=torch.finfo(torch.float32).tiny)
        if self._margins != (0, 0):
            x = torch.nn.functional.pad(x, self._margins)
        y: Tensor = exchange.arrange(exchange.spread(self._run(x, None, scale, torch.float32), Partial()))
        return exchange.give((y if self.bias is None else y + self.bias).to(x.dtype))


class ParallelExperts(Experts):
    """Holds some of the experts, and sees every token. The ranks' results are added in fp32."""

    _exchange: Exchange
    _first_expert: int

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Any:
        exchange = self._exchange
        x, ids, weights = (exchange.take(tensor, Replicate()) for tensor in (autocast(x), expert_ids, expert_weights))
        biases = [_local_input(self.gate_up_bias), _local_input(self.down_bias)]
        y = self._run(x, ids - self._first_expert, weights, biases, torch.float32)
        return exchange.give(exchange.arrange(exchange.spread(y, Partial())).to(x.dtype))
