"""The steps of `from_pretrained` and `save_pretrained` that transformers leaves to a quantizer."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from .._formats import FLOAT_DTYPES, FORMATS
from ..checkpoints._convert import sensitive_role
from ..nn._quantize_model import as_predicate, is_layer, obstacle, plan
from ..nn._weight import FrozenWeight
from ._config import METHOD, BlockscaleConfig
from ._pending import PendingLayer
from ._saving import encode
from ._stored import place_layers, read_layers


class _Quantize(ConversionOps):
    """Takes each float weight as soon as transformers has read it, and gives it nothing back to keep."""

    def __init__(self, pending: dict[str, PendingLayer]) -> None:
        self.pending = pending

    def convert(self, input_dict: dict[str, Any], *_: Any, **kwargs: Any) -> dict[str, Any]:
        others = {}
        for key, value in input_dict.items():
            owner, _dot, name = key.rpartition(".")
            if owner in self.pending and name in self.pending[owner].weight_names:
                self.pending[owner].quantize(name, value[0] if isinstance(value, list) else value)
                kwargs["missing_keys"].discard(key)
            else:  # One stored tensor may be split into several parameters.
                others[key] = value
        return others


@register_quantizer(METHOD)
class BlockscaleQuantizer(HfQuantizer):
    """transformers takes every checkpoint for a float one, and reads all but the quantized layers."""

    quantization_config: BlockscaleConfig

    def __init__(self, quantization_config: BlockscaleConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.declared: Any = None
        """The checkpoint's own `quantization_config`."""
        self._loading: tuple[Any, list[str] | None] | None = None
        self._pending: dict[str, PendingLayer] = {}

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                f"from_pretrained: device_map must name only GPUs or only the CPU, as quantized layers cannot be "
                f"offloaded, got {', '.join(sorted(places))}"
            )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in FLOAT_DTYPES:
            raise ValueError(f"from_pretrained: dtype must be bf16, fp16 or fp32, got {dtype}")
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise ValueError("from_pretrained: BlockscaleConfig must come without tp_plan and distributed_config")
        self._loading = model, kwargs["checkpoint_files"]

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """The first step that knows how stored names become the model's, and the last before devices are chosen."""
        if self._loading is not None:
            (model, paths), self._loading = self._loading, None
            self._expect_stored(model, paths, weight_conversions)
            if self.quantization_config.format is not None:
                self._expect_floats(model, self.quantization_config.format)
            elif not self._pending:
                raise ValueError(
                    "from_pretrained: the checkpoint has no quantized layer for this model, so BlockscaleConfig needs "
                    f"a format: one of {', '.join(FORMATS)}"
                )
        return weight_conversions

    def _expect_stored(self, model: Any, paths: list[str] | None, conversions: list[Any]) -> None:
        config = self.quantization_config
        files, layers = read_layers(paths, model.config, self.declared, config.convention)
        if files is None:
            return
        weights, used = place_layers(files, layers, model, conversions)
        for key, stored in weights.items():
            owner, _, name = key.rpartition(".")
            if owner not in self._pending:
                module, parent = model.get_submodule(owner), model.get_submodule(owner.rpartition(".")[0])
                reason = obstacle(module, parent, []) if is_layer(module) else f"it is a {type(module).__name__}"
                if reason:
                    raise ValueError(f"from_pretrained: {owner} is stored quantized, and cannot be run so: {reason}")
                self._pending[owner] = PendingLayer(owner, module, config)
            self._pending[owner].expect(name, stored)
            if model.all_tied_weights_keys.pop(key, None):  # The checkpoint has a weight of its own for it.
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *(f"^{re.escape(name)}$" for name in used)}

    def _expect_floats(self, model: Any, format: str) -> None:
        config = self.quantization_config
        tied = {key.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for key in pair}
        in_fp32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
        is_named, head = as_predicate([*in_fp32, *(config.skip or ())]), model.get_output_embeddings()

        def is_skipped(name: str, module: torch.nn.Module) -> bool:
            by_default = config.skip is None and (module is head or sensitive_role(name) is not None)
            return by_default or name in self._pending or name in tied or is_named(name, module)

        formats = [name for name in (format, config.activations) if name in FORMATS]
        for name, *others in plan("from_pretrained", model, formats, is_skipped):
            if not others:
                self._pending[name] = PendingLayer(name, model.get_submodule(name), config)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        owner, _dot, name = param_name.rpartition(".")
        is_weight = owner in self._pending and name in self._pending[owner].weight_names
        return is_weight and self.quantization_config.format is not None

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        format = self.quantization_config.format
        if format is None or not self.param_needs_quantization(model, param_name):
            return param.element_size()
        sample = FrozenWeight((128, 128), format, None, param.dtype, torch.device("meta"))
        return sum(part.nbytes for part in sample.state()) / sample.shape.numel()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self._pending)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        while self._pending:
            name, pending = self._pending.popitem()
            if pending.weights:  # Otherwise the checkpoint lacks it, and transformers has made a new one.
                layer = pending.build().eval()
                if hook := getattr(pending.module, "_hf_hook", None):  # It brings the inputs to the layer's GPU.
                    from accelerate.hooks import add_hook_to_module

                    add_hook_to_module(layer, hook)
                model.set_submodule(name, layer)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return None, {}
        tensors, model.config.quantization_config = encode(model)
        return tensors, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
