"""The Adam kernel: the back ends agree bit for bit, and stored moments read back exactly."""

import itertools
import os
from unittest import mock

import pytest
import torch
from checks import assert_same_bits, normal
from kernel_cases import adam_step

from msamp._kernels import moments, native

FACTORS = moments.Factors(0.0, 0.9, 0.1, 0.999, 0.001, 0.01, 1e-8, 0.9999)
STORAGES = list(itertools.product(moments.FIRST_DTYPES, moments.SECOND_DTYPES))
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
CPU = torch.device("cpu")


def _wild(numel, seed):
    """Blocks from all over float32's range, a wide spread inside each, and some zeros."""
    by_block = torch.linspace(-150, 50, -(-numel // 128)).repeat_interleave(128)[:numel]
    values = normal(numel, seed=seed) * torch.exp2(by_block + normal(numel, seed=99) * 8).clamp(
        max=1e18
    )
    values[::7] = 0
    return values


def _run(gradients, dtype, storage, factors=FACTORS):
    parameter = normal(len(gradients[0]), dtype=dtype)
    state = [moments.zeros(len(parameter), each, CPU) for each in storage]
    for index, gradient in enumerate(gradients):
        adam_step(parameter, gradient, *state, factors, 1 + index)
    return [parameter, *(tensor for moment in state for tensor in moment if tensor is not None)]


def _by_the_reference(*args):
    with mock.patch.dict(os.environ, MSAMP_KERNELS="torch"):
        return _run(*args)


def _assert_agree(*args, finite=True):
    got, expected = _run(*args), _by_the_reference(*args)
    for ours, theirs in zip(got, expected, strict=True):
        assert_same_bits(ours, theirs, finite=finite)


@pytest.fixture(params=native.INSTRUCTION_SETS)
def _each_instruction_set(request, monkeypatch):
    monkeypatch.setattr(native, "instruction_set", request.param)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_native_matches_the_reference(dtype, storage):
    for numel, gradient_dtype in itertools.product((1, 7, 128, 2305), FLOATS):
        gradients = [normal(numel, seed=seed, dtype=gradient_dtype) for seed in range(3)]
        _assert_agree(gradients, dtype, storage, FACTORS._replace(l2=0.1))
    _assert_agree([_wild(20_003, seed) for seed in range(4)], dtype, storage)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_native_matches_the_reference_after_an_overflow(dtype, storage):
    gradients = [normal(777, seed=seed) for seed in range(3)]
    gradients[1][[3, 200, 400, 776]] = torch.tensor([torch.inf, torch.nan, 3.3e38, -torch.inf])
    gradients[1].view(torch.int32)[600] = -1  # A NaN that random bits would carry over into zero.
    _assert_agree(gradients, dtype, storage, finite=False)
    parameter = _run(gradients, dtype, storage)[0]
    assert parameter[[3, 200, 600, 776]].isnan().all()
    assert parameter[256:384].isfinite().all()


def test_the_thread_count_changes_nothing(monkeypatch):
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(_run([normal(100_003)] * 2, torch.bfloat16, STORAGES[0]))
    for one, three in zip(*results, strict=True):
        assert_same_bits(one, three)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, moments.NIBBLES], ids=str)
def test_writing_what_was_read_changes_no_value(dtype):
    gradients = [_wild(50_003, seed) for seed in range(3)]
    _, *state = _run(gradients, torch.float32, (dtype, dtype))
    stored = moments.Moment(*state[:2]), moments.Moment(*state[2:])
    again = [moments.zeros(50_003, dtype, CPU) for _ in stored]
    moments.write_second(again[1], moments.read_second(stored[1], 50_003))
    moments.write_first(*again, moments.read_first(*stored, 50_003))
    assert_same_bits(moments.read_second(again[1], 50_003), moments.read_second(stored[1], 50_003))
    assert_same_bits(moments.read_first(*again, 50_003), moments.read_first(*stored, 50_003))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gradient": torch.zeros(299)}, "300 contiguous values"),
        ({"parameter": torch.zeros(600)[::2]}, "contiguous values"),
        ({"exp_avg": moments.zeros(299, torch.uint8, CPU)}, "codes of exp_avg as 300"),
        ({"exp_avg": moments.Moment(torch.zeros(300).half(), None)}, "without scales"),
        ({"exp_avg": moments.Moment(torch.zeros(300).half(), torch.ones(2))}, "scales of exp_avg"),
        ({"exp_avg_sq": moments.zeros(300, torch.int16, CPU)}, "exp_avg_sq to be stored as"),
    ],
)
def test_bad_operands_never_reach_a_kernel(change, message):
    operands = {
        "parameter": torch.zeros(300),
        "gradient": torch.zeros(300),
        "exp_avg": moments.zeros(300, torch.uint8, CPU),
        "exp_avg_sq": moments.zeros(300, torch.float16, CPU),
    }
    with pytest.raises((TypeError, ValueError), match=message):
        adam_step(*(operands | change).values(), FACTORS, 1)
