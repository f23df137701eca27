"""What `save_pretrained` writes: the layouts of `save`."""

from typing import Any

from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ..checkpoints._experts import Weight
from ..checkpoints._gpt_oss import encoder_for
from ..nn import Experts, Linear
from ._stored import STACKINGS, TRANSPOSING, steps_of


def _matrix_names(name: str, axes: int, converters: list[Any]) -> list[str] | None:
    """Those that a stack of experts was made from in loading, if it was."""
    for converter in converters:
        reverse = converter.reverse_transform()
        first, pattern = reverse.rename_source_key(name)
        if pattern is None or (axes == 3 and steps_of(converter) == TRANSPOSING):
            continue
        if axes != 3 or steps_of(converter) not in STACKINGS:
            raise ValueError(
                f"save_pretrained: {name} is quantized, so it cannot go back through the model's conversion "
                f"{', '.join(step for step, _ in steps_of(converter))}; leave it in floats with skip=, or use "
                "`blockscale convert` on the original"
            )
        return [first.replace(reverse.target_patterns[0], each).replace("*", "{}") for each in reverse.target_patterns]
    return None


def encode(model: Any) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The tensors, and the `quantization_config` that describes them."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, (Linear, Experts))}
    # The parameter's name, then the prepared weight, its activations, their scale, and its bias.
    weights: dict[str, tuple[Any, ...]] = {}
    for name, m in layers.items():
        if isinstance(m, Linear):
            weights[f"{name}.weight"] = m.prepared, m.activations, m.activation_scale, m.bias
        else:
            weights[f"{name}.gate_up_proj"] = m.gate_up, m.activations, m.gate_up_activation_scale, m.gate_up_bias
            weights[f"{name}.down_proj"] = m.down, m.activations, m.down_activation_scale, m.down_bias

    conversions = (getattr(model, "_weight_conversions", None) or [])[::-1]
    converters = [step for step in conversions if isinstance(step, WeightConverter)]
    renamings: list[Any] = [step.reverse_transform() for step in conversions if isinstance(step, WeightRenaming)]
    kinds = ((name, w.format, len(w.shape), activations) for name, (w, activations, *_) in weights.items())
    encoder = encoder_for(model.config.model_type, kinds)
    encoder.stored_name = lambda name: rename_source_key(f"{name}.weight", renamings, [])[0].removesuffix(".weight")

    tensors: dict[str, Tensor] = {}
    for name, tensor in model.state_dict().items():
        if name.rpartition(".")[0] not in layers:
            tensors.update(encoder.plain(name, tensor))
    for name, (w, *rest) in weights.items():
        for group in encoder.quantized(Weight(name, w.unpack(), *rest), _matrix_names(name, len(w.shape), converters)):
            tensors.update({key: tensor.detach() for key, tensor in group.items()})
    return tensors, encoder.config()
