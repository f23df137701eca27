"""The argument that selects our quantizer."""

from collections.abc import Iterable

import torch
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._formats import FORMATS
from .._quantize import quantize
from ..checkpoints import CONVENTIONS

METHOD = "blockscale"
AS_DECLARED = "checkpoint"


@register_quantization_config(METHOD)
class BlockscaleConfig(QuantizationConfigMixin):
    """The `quantization_config` for `from_pretrained`. Layers that are stored quantized keep their codes.

    Args:
        format: for the layers that are stored in floats. By default they stay so.
        activations: a format to quantize x to, or "checkpoint" for what each layer declares. By default, none.
        rounding: as in `quantize`.
        approximate, batch_invariant: as in `linear`.
        skip: as in `quantize_model`. By default the embeddings, the output head and the routers stay in floats.
        convention: as in `load`.
    """

    def __init__(
        self,
        format: str | None = None,
        *,
        activations: str | None = None,
        rounding: str | None = None,
        approximate: bool = False,
        batch_invariant: bool = False,
        skip: str | Iterable[str] | None = None,
        convention: str | None = None,
        quant_method: str = METHOD,
    ) -> None:
        choices = {
            "format": (format, FORMATS),
            "activations": (activations, (*FORMATS, AS_DECLARED)),
            "convention": (convention, CONVENTIONS),
            "quant_method": (quant_method, (METHOD,)),
        }
        for name, (value, known) in choices.items():
            if value is not None and value not in known:
                raise ValueError(f"BlockscaleConfig: {name} must be one of {', '.join(known)}, got {value!r}")
        if format is None and (rounding is not None or skip is not None):
            raise ValueError("BlockscaleConfig: rounding and skip must come with a format, got none")
        if format is not None:  # Refuses the rounding now. Later, transformers would hide the reason in its report.
            quantize(torch.empty(0, 128, dtype=torch.float32, device="cpu"), format, rounding=rounding)
        self.quant_method = METHOD  # type: ignore[assignment]
        self.format, self.activations, self.rounding = format, activations, rounding
        self.approximate, self.batch_invariant = approximate, batch_invariant
        self.skip = None if skip is None else [skip] if isinstance(skip, str) else list(skip)
        self.convention = convention
