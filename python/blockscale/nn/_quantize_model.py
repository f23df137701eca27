"""Replaces the layers of a model."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.nn import Module

from .._checks import refuse_type
from .._formats import FLOAT_DTYPES, format_id
from ._experts import Experts
from ._float_experts import has_stacked_experts, read_experts
from ._linear import Linear, float_weight, is_conv1d
from ._module import QuantizedModule
from ._weight import storage_shapes

Skip = str | Iterable[str] | Callable[[str, Module], bool]


def as_predicate(skip: Skip) -> Callable[[str, Module], bool]:
    if callable(skip):
        return skip
    patterns = [skip] if isinstance(skip, str) else list(skip)
    return lambda name, _: any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def is_layer(module: Module) -> bool:
    is_linear = isinstance(module, torch.nn.Linear) and not isinstance(module, QuantizedModule)
    return is_linear or is_conv1d(module) or has_stacked_experts(module)


def obstacle(module: Any, parent: Module | None, formats: list[str]) -> str | None:
    """Why a layer has to stay as it is."""
    if has_stacked_experts(module):
        if read_experts(module) is None:
            return "moe does not compute these experts"
        weights = [weight.mT if module.is_transposed else weight for weight in (module.gate_up_proj, module.down_proj)]
    elif isinstance(parent, torch.nn.MultiheadAttention):
        return "MultiheadAttention reads the weight and never calls the layer"
    elif not is_conv1d(module) and type(module).forward is not torch.nn.Linear.forward:
        return "the class has its own forward"
    elif type(module.weight) is not torch.nn.Parameter:
        return "the weight is not a plain parameter"
    else:
        weights = [float_weight(module)]
    if "forward" in vars(module):
        return "forward has been replaced"
    for weight in weights:
        if weight.dtype not in FLOAT_DTYPES:
            return f"the weight is {weight.dtype}"
        for format in formats:
            try:
                storage_shapes(weight.shape, format)
            except ValueError:
                return f"{weight.shape[-1]} input features are not whole blocks of {format}"
    return None


def plan(call: str, model: Module, formats: list[str], skip: Skip) -> list[list[str]]:
    """The names of the layers to replace, grouped by their weights. It warns of those that cannot be.

    It holds no module and no tensor, so each weight is freed when its layers are replaced.
    """
    is_skipped, modules = as_predicate(skip), dict(model.named_modules(remove_duplicate=False))
    users, groups, left = defaultdict(set), defaultdict(list), defaultdict(list)
    for name, module in modules.items():
        for parameter in module.parameters(recurse=False):
            users[id(parameter)].add(name)
        if is_layer(module) and not is_skipped(name, module):
            if reason := obstacle(module, modules[name.rpartition(".")[0]] if name else None, formats):
                left[reason].append(name)
            else:
                weights = (module.gate_up_proj, module.down_proj) if has_stacked_experts(module) else (module.weight,)
                groups[tuple(map(id, weights))].append(name)
    for key in [key for key, names in groups.items() if any(users[weight] != set(names) for weight in key)]:
        left["the weight is tied to one that stays in floats"] += groups.pop(key)
    if left:
        reasons = "".join(f"\n  {reason}: {', '.join(names)}" for reason, names in left.items())
        warnings.warn(f"{call}: these layers stay in floats; name them in skip to accept that{reasons}", stacklevel=3)
    return list(groups.values())


def _replace(model: Module, names: list[str], format: str, **options: Any) -> Module:
    """Replaces layers that share a weight by ones that do."""
    layers: dict[Module, QuantizedModule] = {}
    for name in names:
        old: Any = model.get_submodule(name)
        if isinstance(old, QuantizedModule):  # Its parent has more than one name.
            continue
        if old not in layers:
            new = (Experts if has_stacked_experts(old) else Linear).from_float(old, format, **options)
            for other, layer in layers.items():
                if type(other) is type(old):
                    new._weights = dict(layer._weights)
            # The same dictionaries, so that the handles of hooks still remove them.
            hooks = {key: value for key, value in vars(old).items() if "forward_" in key or "backward_" in key}
            vars(new).update({key: value for key, value in hooks.items() if "hook" in key})
            layers[old] = new
        if not name:
            return layers[old]
        model.set_submodule(name, layers[old])
    return model


def quantize_model(
    model: Module,
    format: str,
    *,
    activations: str | None = None,
    rounding: str | None = None,
    approximate: bool = False,
    batch_invariant: bool = False,
    skip: Skip = ("lm_head",),
) -> Module:
    """Replaces linear layers and stacked experts by quantized ones, in place, and returns the model.

    Each float weight is freed before the next is read. One warning lists the layers that had to stay as they are.

    Args:
        skip: names of modules to leave, with all that is inside them. A name matches any run of whole components of a
            module's path, and may have wildcards. Or a function of a layer's path and the layer.
    """
    if not isinstance(model, Module):
        refuse_type("quantize_model", "model", "a torch.nn.Module", model)
    formats = [format] if activations is None else [format, activations]
    for name in formats:
        format_id(name)
    for names in plan("quantize_model", model, formats, skip):
        model = _replace(
            model,
            names,
            format,
            rounding=rounding,
            activations=activations,
            approximate=approximate,
            batch_invariant=batch_invariant,
        )
    return model
