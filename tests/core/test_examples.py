"""Core's examples, started as their docstrings say."""

import re

import pytest
import tiny_gpt2
from checks import largest
from commands import ROOT, assert_learns_with_fewer_bytes, script


def numbers(pattern, printed):
    return [float(number.replace(",", "")) for number in re.findall(pattern, printed)]


def test_no_example_lacks_a_test():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    scripts = [path for path in ROOT.glob("examples/*.py") if "torchrun" in path.read_text()]
    assert len(scripts) >= 6
    assert [path.name for path in scripts if f'"examples/{path.name}"' not in tests] == []


@pytest.mark.parametrize(
    ("path", "kinds"),
    [
        ("examples/fsdp1_gpt.py", ["fsdp_weights", "fsdp_gradients"]),
        ("examples/fsdp2_gpt.py", ["fsdp_weights", "fsdp_gradients"]),
        ("examples/with_trainer.py", ["ddp"]),
        ("examples/with_accelerate.py", ["ddp"]),
        ("examples/with_lightning.py", ["ddp"]),
        ("examples/tensor_parallel.py", ["tensor_parallel"]),
        ("examples/pipeline.py", ["pipeline"]),
    ],
)
def test_the_small_model_learns_with_fewer_bytes(path, kinds):
    assert_learns_with_fewer_bytes(script(path), kinds)


def test_fine_tuning_at_o2_tracks_the_exact_run(tmp_path):
    options = "--model", tiny_gpt2.save_in(tmp_path), "--steps=10", "--lr=3e-3"
    # The default text changes with Python's version, and 3.12's makes the exact run's loss spike.
    printed = script("examples/finetune_distilgpt2.py", *options, f"--text={ROOT / 'LICENSE'}")
    losses = numbers(r"(?m)^ +\d+ +[\d.]+ +([\d.]+)$", printed)
    assert losses[9] < losses[0] - 1
    assert numbers(r"difference in loss: ([\d.]+)%", printed)[0] < 0.25
    sent, exact = numbers(r"(?:sent:|against) ([\d,]+)", printed)
    assert sent < 0.55 * exact


def test_the_parallel_mlp_reports_its_errors_and_bytes():
    printed = script("examples/parallel_mlp.py")
    shares = numbers(r"at ([\d.]+) of bf16", printed)
    assert len(shares) == 2
    assert largest(shares) < 0.53
    assert largest(numbers(r"([\d.]+)% in FP8", printed)) < 5


@pytest.mark.soak
def test_the_race_runs_every_method():
    printed = script("benchmarks/race.py", "--steps=5")
    stock, *others = numbers(r"([\d.]+) \| [\d.]+ s", printed)
    assert others == pytest.approx([stock] * 6, rel=0.05)
