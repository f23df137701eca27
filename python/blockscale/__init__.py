"""Block-scaled matrix multiplication: NVFP4, MXFP4, MXFP8 and blockwise FP8."""

from ._formats import FORMATS
from ._linear import algorithms, linear, workspace_bytes
from ._native import BUILD, CMAKE_PREFIX_PATH
from ._prepared import PreparedWeight, prepare
from ._quantized import QuantizedTensor, quantize

__version__ = BUILD.version

__all__ = [
    "CMAKE_PREFIX_PATH",
    "FORMATS",
    "PreparedWeight",
    "QuantizedTensor",
    "algorithms",
    "linear",
    "prepare",
    "quantize",
    "workspace_bytes",
]
