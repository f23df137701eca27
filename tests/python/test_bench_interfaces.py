"""The script that times the interfaces, which also requires that they all give the same bits."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "interfaces.py"


def test_every_interface_is_timed_and_agrees():
    command = [sys.executable, SCRIPT, "--device", "cpu", "--backend", "aot_eager"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for name in ("torch.compile", "nn.Linear", "nn.Experts", "sglang.cutlass_fp4_group_mm", "quack.mxfp8_gemm"):
        assert name in done.stdout
