"""Seeded damage to bytes, to JSON, and to the tensors of a safetensors file."""

import json
import math

ITEM_BITS = {"F4": 4, "F6_E2M3": 6, "BOOL": 8, "U8": 8, "I8": 8, "F8_E4M3": 8, "F8_E5M2": 8, "F8_E8M0": 8}
ITEM_BITS |= {"BF16": 16, "F16": 16, "U16": 16, "F32": 32, "I32": 32, "U32": 32, "F64": 64, "U64": 64, "C64": 64}
HUGE = [2**11, 2**16, 2**24, 2**29, 2**30, 2**30 + 1, 2**31, 2**40, 2**62, 2**63, 2**64 - 1]
NESTED = "<nested>"
TEXTS = ["", ".", "..", "/", "a\0b", "\ud800", "é" * 300, "a." * 3000, "128x128", "axb", "Linear", NESTED]
TEXTS += ["re:(", "re:.*", "re:(.*.*.*)*(?<=z)", "re:(a{9999}){9999}", "re:" + "(" * 400 + ")" * 400]
TEXTS += ["modelopt", "compressed-tensors", "fp8", "mxfp8", "mxfp4", "nvfp4", "NVFP4", "FP8_PB_WO", "gpt_oss", "llama4"]
VALUES = [None, True, False, 0, 1, -1, 4, 8, 16, 32, 128, 0.5, math.nan, math.inf, [], {}, [[]], [1, 32], {"a": {}}]
LEAVES = ["weight", "weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale", "weight_scale_inv"]
LEAVES += ["input_scale", "weight_zero_point", "comfy_quant", "bias", "gate_up_proj", "down_proj", "down_proj_bias"]


def damaged_bytes(random, content):
    at = random.randrange(len(content) + 1)
    span = random.choice([1, 1, 2, 8, 64])
    return random.choice(
        [
            lambda: content[:at],
            lambda: content[:at] + content[at + span :],
            lambda: content[:at] + random.randbytes(span) + content[at + span :],
            lambda: content[:at] + random.choice([b"\0", b"\xff", b"\t", b"\n", b"\r", b"9"]) * span + content[at:],
            lambda: content[:at] + content[at : at + span] * random.choice([2, 3000]) + content[at + span :],
            lambda: random.choice([0, 1, len(content), 10**8, *HUGE]).to_bytes(8, "little") + content[8:],
        ]
    )()


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def damaged_json(random, content):
    """One value is replaced, wrapped, renamed or removed."""
    root = [json.loads(content)]
    node, key = random.choice(list(_places(root)))
    alike = TEXTS if isinstance(node[key], str) else HUGE
    how = random.randrange(6 if isinstance(node, dict) else 4)
    if how < 4:
        node[key] = random.choice([VALUES, VALUES + TEXTS, alike, [[node[key]], {"a": node[key]}]][how])
    elif how == 4:
        node[random.choice(TEXTS)] = node.pop(key)
    else:
        del node[key]
    return json.dumps(root[0]).replace(f'"{NESTED}"', "[" * 50_000 + "]" * 50_000).encode()


def unpack(content):
    """The header of a safetensors file, as bytes, and the rest."""
    end = 8 + int.from_bytes(content[:8], "little")
    return content[8:end], content[end:]


def pack(header, data):
    return len(header).to_bytes(8, "little") + header + data


def _other_shape(random, shape):
    axis, size = random.randrange(len(shape) + 1), random.choice([0, 1, 2, 3, 16, 32, 129])
    shapes = [[], [1], [1] * 70, shape[::-1], [math.prod(shape)], shape[:axis] + shape[axis + 1 :]]
    shapes += [[*shape[:axis], size, *shape[axis + skip :]] for skip in (0, 1, 1)]
    return random.choice([*shapes, random.sample([0, *random.choices(HUGE, k=2)], random.choice([2, 3]))])


def _empty_layers(random, entries):
    """Every matrix loses one axis and grows along another, so codes and scales may still agree."""
    lost, grown = random.sample(range(3), 2)
    factor = random.choice([1, 1, 2**8, 2**16, 2**22, 2**40])
    for entry in entries.values():
        if len(shape := entry["shape"]) > 1:
            shape[grown % len(shape)] *= factor
            shape[lost % len(shape)] = 0


def parsed(content):
    """Each tensor's entry, with its "bytes", and the metadata."""
    header, data = unpack(content)
    entries = json.loads(header)
    metadata = entries.pop("__metadata__", {})
    return {name: entry | {"bytes": data[slice(*entry["data_offsets"])]} for name, entry in entries.items()}, metadata


def written(entries, metadata):
    """Each tensor's bytes are cut or repeated to fit its dtype and shape."""
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, entry in entries.items():
        size, old = math.prod(entry["shape"]) * ITEM_BITS[entry["dtype"]] // 8, entry["bytes"] or b"\1"
        size = size if size < 2**22 else 0
        header[name] = {"dtype": entry["dtype"], "shape": entry["shape"], "data_offsets": [len(data), len(data) + size]}
        data += (old * (size // len(old) + 1))[:size]
    return pack(json.dumps(header).encode(), data)


def damaged_tensors(random, content):
    """The file stays valid safetensors, with other names, dtypes, shapes, values or metadata."""
    entries, metadata = parsed(content)
    name = random.choice(list(entries))
    entry, how = entries[name], random.randrange(9)
    if how == 0:
        entry["dtype"] = random.choice(list(ITEM_BITS))
        if entry["dtype"] == "F4":  # So that torch, which counts pairs, sees the old shape.
            entry["shape"] = [*entry["shape"][:-1], 2 * math.prod(entry["shape"][-1:])]
    elif how in (1, 2):
        entry["shape"] = _other_shape(random, entry["shape"])
    elif how == 3:
        _empty_layers(random, entries)
    elif how == 4:
        entries[f"{name.rpartition('.')[0]}.{random.choice(LEAVES)}"] = dict(entry)
    elif how == 5:
        entries[random.choice(["", "a." * 20_000, "0."]) + random.choice([name, *LEAVES])] = entries.pop(name)
    elif how == 6 and len(entries) > 1:
        del entries[name]
    elif how == 7 and name.endswith("comfy_quant"):
        entry["bytes"] = damaged_json(random, entry["bytes"])
        entry["shape"] = [len(entry["bytes"])]
    elif how == 7 and metadata:
        key = random.choice(sorted(metadata))
        metadata[key] = damaged_json(random, metadata[key]).decode()
    else:
        entry["bytes"] = random.choice([b"\0", b"\xff", b"\x7f", b"\x80", random.randbytes(64)])

    return written(entries, metadata)
