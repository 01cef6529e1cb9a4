"""The example and the convergence benchmark, run as a user would."""

import re

import pytest
import tiny_gpt2
from checks import error
from commands import assert_learns_with_fewer_bytes, script
from safetensors.torch import load_file


def test_the_trainer_example_learns_with_only_the_flag(tmp_path):
    start, tuned = tiny_gpt2.save_in(tmp_path / "start"), tmp_path / "tuned"
    options = "--model", start, "--steps=4", "--output", tuned
    printed = script("examples/deepspeed_trainer.py", *options, with_logs=True)
    assert "msamp O3, ZeRO stage 2: gradients as e4m3; low-bit Adam state; weights as" in printed
    first, *_, last = map(float, re.findall(r"'loss': '?([\d.]+)", printed))
    assert last < first
    before, after = (load_file(folder / "model.safetensors") for folder in (start, tuned))
    name = "transformer.h.0.mlp.c_fc.weight"
    assert 0 < error(after[name], before[name].to(after[name].dtype)) < 0.05


@pytest.mark.soak
def test_the_convergence_benchmark_tells_o3_from_the_damaged_control():
    options = "--steps=30", "--seeds=1", "--only", "O3, ZeRO 2", "damaged control"
    printed = script("benchmarks/convergence.py", *options)
    _, o3, damaged = map(float, re.findall(r"\| ([+-][\d.]+)% \|", printed))
    assert abs(o3) < 0.25
    assert damaged > 2.5


@pytest.mark.parametrize("kind", ["experts", "pipeline"])
def test_the_parallel_example_learns_with_fewer_bytes(kind):
    printed = script("examples/deepspeed_parallel.py", kind)
    kinds = [f"deepspeed_{kind}", "deepspeed_gradients"]
    assert_learns_with_fewer_bytes(printed, kinds)
