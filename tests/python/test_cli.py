"""The `blockscale` command."""

import json

import pytest

import blockscale as bs
from blockscale.bench import contenders
from blockscale.cli import main

SMALL = ["bench", "--formats", "nvfp4", "mxfp8", "--shapes", "64x128", "--rows", "1", "20"]


def test_info(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert f"blockscale {bs.__version__}" in text
    assert "cpu: reference" in text


@pytest.mark.parametrize("mode", ["graph", "interleaved", "eager"])
def test_bench_writes_a_table_json_and_a_plot(mode, device, tmp_path, capsys):
    files = ["--json", str(tmp_path / "run.json"), "--plot", str(tmp_path / "run.png")]
    assert main([*SMALL, "--device", device, "--mode", mode, "--peers", "torch", "unprepared", *files]) == 0
    assert "64 x 128" in capsys.readouterr().out
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    assert len(results) == 2 * 2 * 3
    assert all(result["is_right"] and result["microseconds"] > 0 for result in results)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_bench_fails_if_our_answer_is_wrong(monkeypatch, capsys):
    slightly_off = lambda q, dtype, rows: lambda x, out: bs.linear(x, q, alpha=1.01, out=out)  # noqa: E731
    monkeypatch.setitem(contenders.CONTENDERS, contenders.OURS, slightly_off)
    assert main([*SMALL, "--device", "cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_bench_names_a_peer_that_does_not_run(monkeypatch, capsys):
    monkeypatch.setitem(contenders.CONTENDERS, "torch", lambda q, dtype, rows: 1 / 0)
    assert main([*SMALL, "--device", "cpu"]) == 0
    assert "torch did not run nvfp4 64 x 128: ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shapes", "4096"], "expected NxK"),
        (["--rows", "0"], "expected a positive whole number"),
        (["--shapes", "64x40"], "multiple of 16 for nvfp4"),
        (["--json", "/no/such/folder/run.json"], "a folder that exists"),
        (["--plot", "run.txt"], "expected a .png"),
        (["--peers", "humming"], "humming must be installed"),
    ],
)
def test_bench_refuses(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--device", "cpu", *arguments])
    assert message in capsys.readouterr().err
