"""`msamp plan`: its figures, its advice, and its bytes against a real link."""

import json

import pytest
from commands import behind_a_link

from msamp._cli import main

EXAMPLE = "--parameters 7B --nodes 4x8 --link 100gbit --strategy fsdp --tokens 8192"


@pytest.fixture
def plan(capsys):
    def run(more=""):
        assert main(["plan", *f"{EXAMPLE} {more} --json".split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_example_agrees_with_arithmetic(plan):
    report = plan()
    stock, ours = (report["forecasts"][name] for name in ("stock bf16", "int8"))
    assert stock["bytes_leaving_node"] == pytest.approx(3 * 2 * 7e9 * 31 / 32)
    assert ours["bytes_leaving_node"] == pytest.approx(3 * (1 + 4 / 128) * 7e9 * 3 / 4, rel=0.002)
    assert ours["link_seconds"] == pytest.approx(ours["bytes_leaving_node"] * 8 / 100e9)
    assert stock["compute_seconds"] == pytest.approx(6 * 7e9 * 8192 / 400e12)
    assert stock["step_seconds"] == pytest.approx(stock["link_seconds"])
    assert stock["state_bytes"] == 16 * 7e9 / 32
    assert ours["state_bytes"] - ours["state_bytes_with_low_bit_adam"] == 4.9375 * 7e9 / 32
    assert report["recommended_format"] == "int8"
    assert plan("--link 12.5 GB/s --strategy FSDP2 --parameters 7e9 --nodes 4 X 8") == report


@pytest.mark.parametrize(
    ("more", "format"),
    [
        ("--link 3200gbit", None),
        ("--nodes 1x8", None),
        ("--nodes 1x1", None),
        ("--gpu-speed 10T", None),
        ("--strategy ddp --link 10gbit", "e2m1"),
    ],
)
def test_the_advice_follows_the_bottleneck(plan, more, format):
    report = plan(more)
    assert report["recommended_format"] == format
    assert ("will not help you" in report["recommendation"]) == (format is None)


@pytest.mark.parametrize(
    ("strategy", "bytes_a_parameter"),
    [("ddp", 16), ("hsdp", 2), ("ZeRO-1", 4 + 12 / 32), ("zero 2", 2 + 14 / 32), ("zero3", 0.5)],
)
def test_each_strategy_has_its_state_and_sends_less(plan, strategy, bytes_a_parameter):
    rows = plan(f"--strategy {strategy}")["forecasts"]
    assert rows["stock bf16"]["state_bytes"] == 7e9 * bytes_a_parameter
    sent = [rows[name]["bytes_leaving_node"] for name in ("e2m1", "int8", "stock bf16")]
    assert 0 < sent[0] < sent[1] < 0.52 * sent[2]


def test_the_table_calls_itself_a_calculation_and_ends_with_advice(capsys):
    assert main(["plan", *EXAMPLE.split()]) == 0
    printed = capsys.readouterr().out
    assert "a calculation, not a measurement" in printed
    assert printed.splitlines()[-1].startswith('Use Recipe(format="int8")')


@pytest.mark.parametrize(
    ("more", "message"),
    [("--nodes 32", "like 4x8"), ("--nodes 0x8", "from 1 to"), ("--strategy zero", "one of ddp")],
)
def test_a_mistake_is_named(capsys, more, message):
    with pytest.raises(SystemExit):
        main(["plan", *f"{EXAMPLE} {more}".split()])
    assert message in capsys.readouterr().err


def test_its_bytes_are_those_of_the_link():
    options = "--link=1gbit", "--repeats=1", "--formats=e2m1", "--strategies", "ddp", "fsdp", "hsdp"
    results = behind_a_link("2x2", "benchmarks/forecast.py", *options)
    found = [result["bytes_forecast_to_measured"] for result in results]
    assert found == pytest.approx([1, 1, 1], rel=0.03)
