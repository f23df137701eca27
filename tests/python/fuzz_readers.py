"""Reads damaged checkpoints and tuning files under a cap on memory and time. Each must load, or say what is wrong.

    python tests/python/fuzz_readers.py FIRST_SEED COUNT

It prints each seed that fails, and then the count of each outcome. A crash or a hang leaves its seed last.
"""

import faulthandler
import io
import json
import os
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from random import Random

import torch
from checkpoint_files import DEEPSEEK, MODELOPT, comfy_mark, comfy_nvfp4, gpt_oss, modelopt_nvfp4, weight, write
from mutations import damaged_bytes, damaged_json, damaged_tensors, pack, unpack

import blockscale as bs
from blockscale._algorithms import read_tuning_file
from blockscale.cli import main

MORE_BYTES = 2**30
SECONDS_FOR_EACH = 5


def write_samples(root):
    """A small checkpoint in each layout. Each is returned as the contents of its files."""
    nvfp4, fp8, name = weight("nvfp4", (16, 64)), weight("fp8_128x128", (130, 160)), "model.layers.0.self_attn.q_proj"
    mixed = {f"{name}.{format}.weight": weight(format, (4, 128)) for format in bs.FORMATS if format != "mxfp8_e5m2"}
    mixed |= {f"{name}.nvfp4.input_scale": torch.tensor(0.5), "experts.down_proj": weight("mxfp4", (2, 4, 32))}
    bs.save(mixed, root / "sharded", shard_bytes=900, config={"text_config": {}})
    bs.save(mixed, root / "header" / "model.safetensors")
    write(root / "modelopt", modelopt_nvfp4(nvfp4, name), MODELOPT)
    write(root / "older", modelopt_nvfp4(nvfp4, name), model_type="llama", text_config={"quantization_config": None})
    layers = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {name: {"quant_algo": "NVFP4", "group_size": 16}}}
    (root / "older" / "hf_quant_config.json").write_text(json.dumps({"quantization": layers}))
    write(root / "deepseek", {"fc.weight": fp8.data, "fc.weight_scale_inv": fp8.scales}, DEEPSEEK)
    by_row = {"fc.weight": fp8.data[:4], "fc.weight_scale": torch.ones(4, 1), "fc.weight_zero_point": torch.zeros(4, 2)}
    write(root / "rows", by_row)
    write(root / "comfy", comfy_nvfp4(nvfp4) | {"fc.comfy_quant": comfy_mark(format="nvfp4")})
    single = {"fc.weight": fp8.data.view(torch.float8_e5m2)[:4], "fc.weight_scale": torch.tensor(2.0)}
    marks = {"_quantization_metadata": json.dumps({"layers": {"fc": {"format": "float8_e5m2"}}})}
    write(root / "marked", single, metadata=marks)

    stack, name = weight("mxfp4", (2, 4, 64)), "experts.gate_up_proj"
    blocks = gpt_oss(stack, name) | {f"{name}_bias": torch.ones(2, 4)}
    write(root / "gpt-oss", blocks, {"quant_method": "mxfp4"}, model_type="gpt_oss")
    stack = weight("nvfp4", (2, 4, 64))
    turned = {name: stack.data.mT, f"{name}_weight_scale": stack.scales.mT, f"{name}_weight_scale_2": torch.ones(())}
    write(root / "turned", turned | {f"{name}_input_scale": torch.ones(())}, MODELOPT, model_type="gpt_oss")
    stacks = {name: weight("fp8_128x128", (2, 256, 8)), "experts.down_proj": weight("fp8_128x128", (2, 8, 128))}
    parts = {name + end: part for name, q in stacks.items() for end, part in (("", q.data), ("_scale_inv", q.scales))}
    write(root / "stacked", parts, DEEPSEEK, model_type="qwen3_vl_moe")

    for folder in root.iterdir():
        assert any(isinstance(value, bs.QuantizedTensor) for value in bs.load(folder).values())
    return [{file.name: file.read_bytes() for file in sorted(folder.iterdir())} for folder in sorted(root.iterdir())]


def damage(random, name, content):
    if random.random() < 0.15:
        return damaged_bytes(random, content)
    if name.endswith(".json"):
        return damaged_json(random, content)
    if random.random() < 0.15:
        header, data = unpack(content)
        return pack(damaged_json(random, header), data)
    for _ in range(random.choice([1, 1, 2])):
        with suppress(ValueError, RecursionError):  # The first damage may leave no JSON for the second.
            content = damaged_tensors(random, content)
    return content


def run_command(*arguments):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as said:
        try:
            return main([str(argument) for argument in arguments]) == 0
        except SystemExit:
            assert re.search(r"blockscale convert: (save: |the source )", said.getvalue()), said.getvalue()[-300:]
            return False


def read_checkpoint(random, samples, folder):
    files = dict(random.choice(samples))
    name = random.choice(sorted(files))
    files[name] = damage(random, name, files[name])
    (folder / "in").mkdir(parents=True)
    for name, content in files.items():
        (folder / "in" / name).write_bytes(content)
    try:
        tensors = bs.load(folder / "in")
    except (ValueError, FileNotFoundError) as error:
        assert str(error).startswith("load: "), repr(error)[:300]  # noqa: PT017
        return "checkpoints refused"
    weights = {name: q.dequantize() for name, q in tensors.items() if isinstance(q, bs.QuantizedTensor)}
    if random.random() < 0.25:
        assert run_command("inspect", folder / "in")
        if run_command("convert", folder / "in", folder / "out"):
            converted = bs.checkpoints.Checkpoint(folder / "out")
            for name in weights.keys() & converted.layers.keys():
                torch.testing.assert_close(converted[name].dequantize(), weights[name], equal_nan=True)
    return "checkpoints loaded"


class TuningFile:
    """A call must give its exact answer, whatever the file names for it."""

    def __init__(self):
        self.x, self.w = torch.ones(3, 64), bs.quantize(torch.ones(8, 64), "mxfp4")
        for rows in (3, 2):
            bs.tune(self.x[:rows], self.w)
        self.path = Path(read_tuning_file()[0])
        self.content, self.last_said = self.path.read_bytes(), ""

    def read(self, random):
        content = self.content
        for _ in range(random.choice([1, 1, 3])):
            content = damaged_bytes(random, content)
        self.path.write_bytes(self.content)
        assert read_tuning_file()[1] == 2
        self.path.write_bytes(content)
        with tempfile.TemporaryFile() as log:
            stderr = os.dup(2)
            os.dup2(log.fileno(), 2)
            winners = read_tuning_file()[1]
            os.dup2(stderr, 2)
            os.close(stderr)
            log.seek(0)
            self.last_said = log.read().decode() or self.last_said  # The same complaint is made once.
        assert (bs.linear(self.x, self.w) == 64).all()
        if winners or len(content.split()) == 3:  # The header alone is a file too.
            return "tuning files read"
        assert re.match(rf"blockscale: ignoring {re.escape(str(self.path))}, because \w+", self.last_said)
        return "tuning files ignored"


def fuzz(seeds, root):
    os.environ["BLOCKSCALE_CACHE"] = str(root / "cache")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    (root / "samples").mkdir()
    samples, tuning, outcomes = write_samples(root / "samples"), TuningFile(), Counter()

    in_use = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + MORE_BYTES,) * 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # The signal then ends the process, even inside C++.
    for seed in seeds:
        print(f"seed {seed}", end="\r", flush=True)
        signal.setitimer(signal.ITIMER_PROF, SECONDS_FOR_EACH)
        random = Random(seed)
        try:
            outcomes[read_checkpoint(random, samples, root / "case") if seed % 5 else tuning.read(random)] += 1
        except Exception:
            outcomes["failed"] += 1
            print(f"seed {seed} failed:", traceback.format_exc(-2)[:2000].encode(errors="replace").decode())
        shutil.rmtree(root / "case", ignore_errors=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(f"\n{json.dumps(outcomes)}")
    return outcomes["failed"] > 0


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(fuzz(range(first, first + count), Path(scratch)))
