"""The msamp command, as users run it."""

import argparse
import codecs
import json
import os
import re
from unittest import mock

import pytest
import torch
from commands import python, script

from msamp._bench import gpt, races, timing
from msamp._cli import advice, arguments, doctor, main

TEXT = "Naïve [bold]markup[/bold] stays text.\n" * 40


def row(table, name):
    (line,) = (line for line in table.splitlines() if name in line)
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


@pytest.mark.parametrize(
    "launched", [False, pytest.param(True, marks=pytest.mark.soak)], ids=["local ranks", "launched"]
)
def test_the_demo_trains_and_compares(tmp_path, launched):
    (path := tmp_path / "my [notes].txt").write_text(TEXT)
    options = ["--format", "INT8"] if launched else ["--text", path]
    table = (script if launched else python)("-m", "msamp", "demo", "--steps", "8", *options)
    exact, fp8 = row(table, "held-out loss")
    assert exact < 5
    assert fp8 == pytest.approx(exact, rel=0.01)
    assert 2 < row(table, "gradient error")[0] * (4 if launched else 1) < 4
    exact, fp8 = row(table, "bytes sent")
    assert fp8 < 0.28 * exact
    assert "native" in table


@pytest.mark.parametrize(
    "saved",
    [codecs.BOM_UTF8 + TEXT.encode(), TEXT.encode("utf-16"), TEXT.replace("\n", "\r\n").encode()],
    ids=["bom", "utf-16", "crlf"],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "text").write_bytes(saved)
    assert gpt.read_text(path, 64) == TEXT.encode()


@pytest.mark.parametrize(
    ("words", "content", "message"),
    [
        (["demo", "--text", "missing"], b"", "cannot read missing: No such file"),
        (["demo", "--text", "."], b"", "Is a directory"),
        (["demo", "--text", "file"], b"short", "5 bytes.*at least 650"),
        (["demo", "--text", "file"], b"PK\0\0" * 500, "not plain text"),
        (["demo", "--ranks", "1"], b"", "at least 2"),
        (["demo", "--ranks", "5000"], b"", "at most 128"),
        (["demo", "--text", "~nosuchuser/x"], b"", "cannot read ~nosuchuser/x"),
        (["demo", "--text", "/dev/zero"], b"", "over the limit of 256 MiB"),
        (["bench", "--only", "ddp"], b"", "ddp needs at least 2 ranks"),
    ],
)
def test_mistakes_get_one_line_that_names_them(
    tmp_path, monkeypatch, capsys, words, content, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_bytes(content)
    assert main(words) == 2
    assert re.fullmatch(f"msamp {words[0]}: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("command", "variables", "message"),
    [
        ("demo", {"MSAMP_KERNELS": "fast"}, "MSAMP_KERNELS must be one of"),
        ("bench", {"MSAMP_COMPRESS": "maybe"}, "MSAMP_COMPRESS must be 0 or 1"),
        ("doctor", {"RANK": "0", "WORLD_SIZE": ""}, "WORLD_SIZE must be a number"),
        ("bench", {"RANK": "2", "WORLD_SIZE": "2"}, "RANK must be a number from 0 to 1"),
        ("demo", {"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR"),
        ("bench", {"LOCAL_WORLD_SIZE": "two"}, "LOCAL_WORLD_SIZE must be a number"),
        ("bench", {"LOCAL_WORLD_SIZE": "1000000"}, "needs about .* GB, but a rank has"),
    ],
)
def test_a_bad_environment_gets_one_line(monkeypatch, capsys, command, variables, message):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main([command]) == 2
    assert re.fullmatch(f"msamp {command}: .*{message}.*\n", capsys.readouterr().err)


COUNT = arguments.count(10**12)


@pytest.mark.parametrize(
    ("read", "texts", "expected"),
    [
        (arguments.sizes, ["4096, 64k 1.5Mi,", "4096,64 Ki,1536k"], [4096, 65536, 3 << 19]),
        (arguments.sizes, ["16, 384", "16 384"], [16, 384]),
        (COUNT, ["7B", "7b", " 7e9", "7,000,000,000", "7_000M", "7 billion", "0.007T"], 7 * 10**9),
        (COUNT, ["8Ki", "8,192"], 8192),
        (arguments.rate, ["100gbit", "100 Gbit/s", "100Gbps", "100GbE", "12.5 GB/s"], 100e9),
        (arguments.flops, ["400T", "400 TFLOP/s", "0.4pflops", "4e14"], 4e14),
    ],
)
def test_numbers_are_read_as_people_type_them(read, texts, expected):
    assert [read(text) for text in texts] == [expected] * len(texts)


@pytest.mark.parametrize(
    ("read", "texts", "message"),
    [
        (arguments.sizes, ["0", "1.5", "16MB", "", "nan"], "like 4096"),
        (arguments.sizes, ["16,384", "4Ki,16,384", "1,048,576"], "one number or a list"),
        (arguments.sizes, ["1000Gi"], "over the limit of 16Gi"),
        (COUNT, ["1,5B", "7GB", "1.5", "-1", "inf", "1e999"], "whole number like"),
        (COUNT, ["0", "2T"], "from 1 to"),
        (arguments.rate, ["100", "100G", "100gb", "100GBPS"], "bits or bytes"),
        (arguments.rate, ["fast", "0gbit", "100 GiB"], "expected a speed"),
        (arguments.flops, ["400"], "with its unit"),
    ],
)
def test_an_ambiguous_or_huge_number_gets_a_message(read, texts, message):
    for text in texts:
        with pytest.raises(argparse.ArgumentTypeError, match=message):
            read(text)


def bench(*options):
    options = "--json", "--sizes", "4099", "--repeats", "1", "--format", "e2m1", *options
    report = json.loads(script("-m", "msamp", "bench", *options))
    return {result["name"]: result for result in report["results"]}


def test_bench_times_each_collective_in_the_launchers_group():
    results = bench("--only", *races.COLLECTIVES)
    assert list(results) == list(races.COLLECTIVES)
    assert all(result["speedup"].keys() == {"fp32", "bf16"} for result in results.values())
    assert 0.12 < results["all_reduce"]["error"] < 0.16


@pytest.mark.soak
def test_bench_times_everything_unless_told_otherwise():
    results = bench()
    kernels = ["encode", "decode", "adam", "adam, two bytes"]
    others = ["tensor_dist", "ddp", "ddp, 4 MiB buckets"]
    assert list(results) == [*kernels, *races.COLLECTIVES, *others]
    assert "PowerSGD" in results["ddp"]["speedup"]
    assert round(results["ddp"]["numel"] / 1e6) == 13


def test_bench_alone_prints_a_table_of_the_kernels(capsys):
    assert main(["bench", "--sizes", "4Ki", "--repeats", "1"]) == 0
    assert re.search(r"encode +4Ki .* copy_", capsys.readouterr().out)


def test_doctor_finds_ms_amps_own_package(tmp_path, monkeypatch, capsys):
    assert main(["--local_rank=0", "doctor"]) == 0  # As deepspeed's launcher calls it.
    assert "native" in capsys.readouterr().out
    for name, text in {
        "msamp/__init__.py": "",
        "msamp-0.4.0.dist-info/METADATA": "Name: msamp\nVersion: 0.4.0\n",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MSAMP_KERNELS", "fast")
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    for words in ("pip uninstall msamp", str(tmp_path), "MSAMP_KERNELS"):
        assert words in out


def test_doctor_gives_a_verdict_on_each_collective_under_a_launcher():
    out = python("-m", "msamp", "doctor", "--sizes", "2Ki", "--repeats", "1", ranks=2)
    assert re.search(r"link inside a node +[\d.]+ Gbit/s", out)
    assert "MSAMP_COMPRESS" not in out
    assert arguments.rate(re.search(r"--busbw (\S+)", out)[1]) > 0
    assert re.search(r"(?s)e2m1 [\d.]+x \([\d.]+ to [\d.]+\).*Recommended: nothing", out)
    for name in races.COLLECTIVES:
        assert re.search(rf"^{name} +e4m3 has no clear win", out, re.MULTILINE)


def _doctor_switched_off():
    with mock.patch.dict(os.environ, MSAMP_COMPRESS="0"):
        return doctor._measure(torch.device("cpu"), [2048], 1, "int8")


def test_doctor_says_if_it_has_measured_no_compression(ranks, capsys):
    doctor._print({"facts": {}, "problems": []} | ranks(2).run(_doctor_switched_off)[0])
    out = capsys.readouterr().out
    assert "off (MSAMP_COMPRESS=0)" in out
    assert "Recommended: stock bf16" in out


def test_doctor_recommends_the_default_unless_another_format_is_much_faster():
    def choice(*speedups):
        return advice.recommend(dict(zip(["e4m3", "int8", "e2m1"], speedups, strict=True)))

    assert choice(1.87, 1.84, 3.3) == "e2m1"
    assert choice(1.2, 1.3, 1.5) == "e4m3"
    assert choice(1.0, 0.9, 1.04) is None


def test_a_format_wins_from_the_size_after_its_last_loss_and_never_inside_the_noise():
    def verdict(*speedups, noise=0.1, repeats=9):
        results = [
            {"numel": 10**i, "speedup": {"bf16": s}, "spread": {"bf16": [s - noise, s + noise]}}
            for i, s in enumerate(speedups)
        ]
        return doctor.wins_from(results, "bf16", repeats)

    assert (verdict(1.2, 0.9, 1.3, 1.8), verdict(1.5, 1.5), verdict(1.5, 1.01)) == (100, 1, None)
    assert (verdict(1.5, noise=0.6), verdict(1.5, repeats=4)) == (None, None)


def test_the_spread_covers_all_turns_but_outliers():
    ours, theirs = [0, 0, 1, 2, 2, 2, 2, 2, 2, 4, 90], [0, 0, 1, 3, 6, 6, 6, 6, 6, 8, 50]
    turns = [(seconds, 0) for pair in zip(ours, theirs, strict=True) for seconds in pair]
    race = timing.Race("race", 1, {timing.OURS: None, "peer": None}, collective=False)
    with mock.patch.object(timing, "_once", side_effect=turns):
        result = timing.measure(race, torch.device("cpu"), 9)
    assert (result["speedup"], result["spread"]) == ({"peer": 3}, {"peer": [3 / 4, 8 / 2]})
