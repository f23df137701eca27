"""The torch dtypes of each format. Everything else about a format is defined in C++."""

from typing import NamedTuple

import torch


class Dtypes(NamedTuple):
    data: torch.dtype
    scales: torch.dtype


DTYPES = {
    "nvfp4": Dtypes(torch.float4_e2m1fn_x2, torch.float8_e4m3fn),
    "mxfp4": Dtypes(torch.float4_e2m1fn_x2, torch.float8_e8m0fnu),
    "mxfp8": Dtypes(torch.float8_e4m3fn, torch.float8_e8m0fnu),
    "mxfp8_e5m2": Dtypes(torch.float8_e5m2, torch.float8_e8m0fnu),
    "fp8_1x128": Dtypes(torch.float8_e4m3fn, torch.float32),
    "fp8_128x128": Dtypes(torch.float8_e4m3fn, torch.float32),
}

FORMATS = tuple(DTYPES)
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
