"""What is swept. A series is one operation, pairing and layer, over all the row counts."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from ..._formats import FORMATS
from ..cases import Pairing, Shape
from ..experts.routing import Model

ROWS = [1, 2, 8, 9, 16, 17, 33, 64, 65, 100, 129, 200, 257, 384, 513, 777, 1025, 2049, 4096, 16384]
OPERATIONS = ["linear", "grouped_linear", "moe", "grouped_wgrad", "quantize", "dequantize"]


class Network(NamedTuple):
    name: str
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    """Of the dense layers, or of the shared expert."""
    routed: tuple[int, int, int] | None = None
    """The number of experts, top_k, and their intermediate size."""

    @property
    def shapes(self) -> dict[str, Shape]:
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, self.hidden),
            "o": (self.hidden, self.heads * self.head_size),
            "gate_up": (2 * self.intermediate, self.hidden),
            "down": (self.hidden, self.intermediate),
        }

    @property
    def experts(self) -> Model | None:
        return Model(self.name, *self.routed[:2], self.hidden, self.routed[2]) if self.routed else None


NETWORKS = [
    Network("llama-3.2-1b", 2048, 32, 8, 64, 8192),
    Network("qwen2.5-1.5b", 1536, 12, 2, 128, 8960),
    Network("falcon3-10b", 3072, 12, 4, 256, 23040),
    Network("phi-4", 5120, 40, 10, 128, 17920),
    Network("gemma-3-27b", 5376, 32, 16, 128, 21504),
    Network("qwen2.5-72b", 8192, 64, 8, 128, 29568),
    Network("qwen1.5-moe-a2.7b", 2048, 16, 16, 128, 5632, (60, 4, 1408)),
    Network("ernie-4.5-21b-a3b", 2560, 20, 4, 128, 12288, (64, 6, 1536)),
    Network("glm-4.5-air", 4096, 96, 8, 128, 10944, (128, 8, 1408)),
    Network("llama-4-scout", 5120, 40, 8, 128, 8192, (16, 1, 8192)),
]
TINY_NETWORK = Network("tiny", 128, 2, 1, 64, 160, (4, 2, 128))

FLOAT_PAIRINGS = [Pairing(format) for format in FORMATS]
FP8_PAIRINGS = [
    Pairing("fp8_128x128", "fp8_1x128"),
    Pairing("mxfp8", "mxfp8"),
    Pairing("mxfp4", "fp8_1x128"),
    Pairing("mxfp4", "mxfp8"),
]
LINEAR_PAIRINGS = [
    *FLOAT_PAIRINGS,
    *FP8_PAIRINGS,
    Pairing("fp8_1x128", "fp8_1x128"),
    Pairing("mxfp4", "mxfp4"),
    Pairing("nvfp4", "nvfp4"),
    Pairing("nvfp4", approximate=True),
]
EXPERT_PAIRINGS = [*map(Pairing, ("nvfp4", "mxfp4", "mxfp8", "fp8_128x128")), *FP8_PAIRINGS]
WGRAD_PAIRINGS = [Pairing(format, format) for format in ("mxfp8", "fp8_1x128")]


class Series(NamedTuple):
    operation: str
    pairing: Pairing
    model: str
    layer: str
    n: int
    """0 for the quantizers, which take the layer's input. A layer of experts counts as N = 3 I and K = H."""
    k: int
    experts: Model | None = None


def _of_network(network: Network, used: Collection[Shape]) -> Iterator[Series]:
    name = network.name
    for (layer, shape), pairing in product(network.shapes.items(), LINEAR_PAIRINGS):
        if shape not in used:
            yield Series("linear", pairing, name, layer, *shape)
    for operation, layer, pairing in product(("quantize", "dequantize"), ("qkv", "down"), FLOAT_PAIRINGS):
        yield Series(operation, pairing, name, layer, 0, network.shapes[layer][1])
    if experts := network.experts:
        for layer, shape in experts.shapes.items():
            yield from (Series("grouped_linear", p, name, layer, *shape, experts) for p in EXPERT_PAIRINGS)
            yield from (Series("grouped_wgrad", p, name, layer, *shape, experts) for p in WGRAD_PAIRINGS)
        for pairing in EXPERT_PAIRINGS:
            yield Series("moe", pairing, name, "moe", 3 * experts.intermediate, experts.hidden, experts)


def all_series(networks: Sequence[Network], used: Collection[Shape]) -> list[Series]:
    """Leaves out the `used` shapes, and those that an earlier network has too."""
    found: dict[Series, Series] = {}
    for network in networks:
        for series in _of_network(network, used):
            found.setdefault(series._replace(model="", layer=""), series)
    return list(found.values())
