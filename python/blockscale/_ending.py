"""What `linear` can do to its result before it stores it: a gate, then an epilogue, then a quantizer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import tvm_ffi
from torch import Tensor

from ._checks import for_each_expert, refuse_type, with_one_batch_scale
from ._epilogue import Epilogue, Trace, code_for, trace
from ._operands import handed, multiplier, new_output
from ._quantized import QuantizedTensor, empty

_NO_STEPS = tvm_ffi.Shape(())


class Ending(NamedTuple):
    epilogue: Epilogue | Trace | None = None
    aux: Sequence[Tensor] = ()
    gate: str | None = None
    gate_limit: float | None = None
    out_format: str | None = None
    out_scale: float | Tensor | None = None

    def check(self, call: str, out: object, out_dtype: object) -> None:
        if not isinstance(self.aux, (tuple, list)):
            refuse_type(call, "aux", "a tuple of tensors", self.aux)
        if self.epilogue is None and self.aux:
            raise ValueError(f"{call}: aux must come with an epilogue, got none")
        if self.out_format is None and self.out_scale is not None:
            raise ValueError(f"{call}: out_scale must come with out_format, got none")
        if self.out_format is not None and (out is not None or out_dtype is not None):
            raise ValueError(f"{call}: out_format must come without out and out_dtype, got one of them")

    def new_result(
        self,
        call: str,
        sums: tuple[int, ...],
        x: object,
        dtype: torch.dtype | None,
        device: torch.device,
        offsets: Tensor | None,
    ) -> Tensor | QuantizedTensor:
        shape = sums if self.gate is None else (*sums[:-1], sums[-1] // 2)
        if self.out_format is None:
            return new_output(call, shape, x, dtype, device)
        return empty(shape, self.out_format, device, self.scale(call), "linear", offsets)

    def scale(self, call: str) -> float | Tensor | None:
        scale = None if self.out_scale is None else multiplier(call, "out_scale", self.out_scale)
        return scale if call == "linear" else for_each_expert(scale)

    def arguments(self, call: str, result: Tensor | QuantizedTensor) -> tuple[Any, ...]:
        """What the library takes after the groups."""
        aux = [handed(call, "aux", tensor) for tensor in self.aux]
        shape = result.shape
        if len(shape) > 3:
            aux = [with_one_batch_scale(tensor, shape) for tensor in aux]
        scales: tuple[Any, ...] = (None,)
        if isinstance(result, QuantizedTensor):
            _, _, block_scales, format, scale, *_ = result._parts
            scales = (block_scales, format, with_one_batch_scale(scale, shape))
        code = _NO_STEPS if self.epilogue is None else code_for(self.epilogue, len(aux))
        return (self.gate, self.gate_limit, *scales, code, *aux)

    def keywords(self) -> dict[str, Any]:
        """For an operator."""
        traced = None if self.epilogue is None else trace(self.epilogue, len(self.aux))
        return dict(zip(self._fields, (traced, tuple(self.aux), *self[2:]), strict=True))
