"""The commands that measure whole language models."""

import argparse
from dataclasses import asdict
from pathlib import Path

from .._formats import FORMATS
from ..bench.models import decoder, speed
from .common import Commands, count
from .info import add_device_option, chosen_device, describe
from .results import add_json_option, write_json

SPEED_ROW = "{:<13}{:<37}{:<22}{:>9}{:>10}{:>9}{:>9}{:>8}  {}"
PERPLEXITY_ROW = "{:<13}{:>12}{:>13}{:>12}  {}"


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def bench_models(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    on_gpu = device.type == "cuda"
    models = [decoder.ARCHITECTURES[name] for name in args.models or ()] or (
        decoder.FULL_SIZE if on_gpu else decoder.TINY
    )
    steps = [speed.Step(batch, args.context, 1) for batch in args.batches]
    steps.append(speed.Step(1, 0, args.prompt or (2048 if on_gpu else 64)))

    print(f"{describe(device)}; decoding after {args.context} cached tokens")
    print(SPEED_ROW.format("model", "weights", "step", "ms", "tokens/s", "vs bf16", "peak GB", "error", "").rstrip())
    results: list[speed.ModelResult] = []
    for model in models:
        for r in speed.run_model(model._replace(format=args.format or model.format), steps, device):
            cells = [_cell(r.milliseconds, ".2f"), _cell(r.tokens_per_second, ".0f"), _cell(r.speedup, ".2f")]
            cells += [_cell(r.peak_bytes and r.peak_bytes / 1e9, ".1f"), _cell(r.error, ".1%"), r.failure or ""]
            print(SPEED_ROW.format(r.model, r.weights, r.step, *cells).rstrip(), flush=True)
            results.append(r)
    if args.json:
        write_json(args.json, device, [], context=args.context, results=list(map(asdict, results)))
    return int(any(result.failure for result in results))


def bench_perplexity(args: argparse.Namespace) -> int:
    device, text = chosen_device(args.device), args.text.read_text(encoding="utf-8-sig")
    try:
        from ..bench.models import perplexity
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}; `pip install 'blockscale[transformers]'` brings what this needs") from None
    windows = perplexity.read_windows(args.model, text, args.tokens, args.context)

    print(f"{describe(device)}; {sum(map(len, windows))} tokens, up to {args.context} at a time")
    print(PERPLEXITY_ROW.format("weights", "blockscale", "plain torch", "difference", "").rstrip())
    is_right = True
    for r in perplexity.run_formats(args.model, windows, args.formats, args.rounding, device):
        cells = _cell(r.ours, ".3f"), _cell(r.plain, ".3f"), _cell(r.difference, "+.2%"), "" if r.is_right else "WRONG"
        print(PERPLEXITY_ROW.format(r.format, *cells).rstrip(), flush=True)
        is_right &= r.is_right
    return int(not is_right)


def register(commands: Commands) -> None:
    timed = commands.add_parser("bench-models", help="check and time whole models with random weights, beside bf16")
    timed.set_defaults(run=bench_models)
    timed.add_argument("--models", nargs="+", choices=decoder.ARCHITECTURES, help="default: the first two on a GPU")
    timed.add_argument("--format", choices=FORMATS, help="default: nvfp4 for Llama, mxfp4 for gpt-oss")
    timed.add_argument("--batches", nargs="+", type=count, metavar="B", default=[1, 32], help="default: 1 32")
    timed.add_argument(
        "--context", type=count, metavar="T", default=512, help="cached tokens in decoding; default: 512"
    )
    timed.add_argument("--prompt", type=count, metavar="T", help="tokens to prefill; default: 2048 on a GPU")
    add_json_option(timed)

    scored = commands.add_parser("bench-perplexity", help="score a text with a real model in each format")
    scored.set_defaults(run=bench_perplexity)
    scored.add_argument("model", help="a dense language model in floats: a folder, or owner/name on the Hub")
    scored.add_argument("text", type=Path, help="a UTF-8 file")
    scored.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    scored.add_argument("--rounding", help="as in quantize")
    scored.add_argument("--tokens", type=count, default=8192, help="from the start of the text; default: 8192")
    scored.add_argument("--context", type=count, default=1024, help="tokens at a time; default: 1024")
    add_device_option(timed, scored)
