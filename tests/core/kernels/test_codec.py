"""The kernels' conformance: against ml_dtypes, and against each other bit for bit."""

import threading

import ml_dtypes
import numpy as np
import pytest
import torch
from checks import ONE_ROUNDING, assert_same_bits, error, largest, normal
from kernel_cases import encoded, recoded, run_every_kernel, stacked

from msamp._formats import FLOAT_DTYPES, FORMATS, FP8_FORMATS, Codec, block_count
from msamp._kernels import codec
from msamp._kernels.coded import Coded

ORACLES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
CPU = torch.device("cpu")
FLOAT32 = torch.finfo(torch.float32)

each_format = pytest.mark.parametrize("format", FP8_FORMATS.values(), ids=FP8_FORMATS)
each_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)


def unscaled(values, format, **options):
    coded = Coded(torch.empty(len(values), dtype=torch.uint8), torch.ones(1), format, None)
    codec.encode(values, coded, keep_scales=True, **options)
    return coded


def oracle_codes(values, format):
    return torch.from_numpy(values.float().numpy().astype(ORACLES[format.name]).view(np.uint8))


@each_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_input_in_range_matches_ml_dtypes(backend, format, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.abs() <= format.max]
    assert_same_bits(unscaled(values, format).codes, oracle_codes(values, format))
    # With the largest value in each block the scale is 1, and the blockwise path must agree.
    blocks = torch.nn.functional.pad(values, (0, -len(values) % 127)).view(-1, 127)
    blocks = torch.nn.functional.pad(blocks, (0, 1), value=format.max).flatten()
    assert_same_bits(encoded(blocks, format).codes, oracle_codes(blocks, format))


@each_format
def test_float32_next_to_every_tie_is_rounded_once(backend, format):
    grid = torch.arange(format.max_code + 1, dtype=torch.uint8).view(format.dtype).float()
    ties = (grid[:-1] + grid[1:]) / 2
    values = torch.cat([ties, ties.nextafter(grid[:-1]), ties.nextafter(grid[1:]), grid[-1:]])
    values = torch.cat([values, -values])
    assert_same_bits(unscaled(values, format).codes, oracle_codes(values, format))
    assert_same_bits(encoded(values, format, len(values)).codes, oracle_codes(values, format))


@each_format
@each_dtype
def test_all_256_codes_decode_as_in_ml_dtypes(backend, format, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    out = torch.empty(256, dtype=dtype)
    codec.decode(Coded(codes, torch.ones(1), format, None), out)
    expected = codes.numpy().view(ORACLES[format.name]).astype(np.float32)
    assert_same_bits(out, torch.from_numpy(expected).to(dtype), finite=False)


@pytest.mark.parametrize("rounds", [1, pytest.param(4, marks=pytest.mark.soak)])
def test_back_ends_agree_bit_for_bit(backend, use_backend, rounds):
    if backend == "torch":
        pytest.skip("the reference itself")
    for case in range(rounds * (20 if backend == "triton" else 100)):
        use_backend(backend)
        results = run_every_kernel(case)
        use_backend("torch")
        for got, expected in zip(results, run_every_kernel(case), strict=True):
            assert_same_bits(got, expected, finite=False)


@each_dtype
def test_round_trip_error_is_that_of_one_rounding(backend, dtype):
    values = normal(20_003, dtype=dtype)
    assert 0.02 < error(codec.decoded(encoded(values)), values) < ONE_ROUNDING


def test_blocks_keep_small_values_that_one_scale_flushes(backend):
    values = torch.cat([normal(128) * 1e4, normal(128) * 1e-4])
    assert error(codec.decoded(encoded(values))[128:], values[128:]) < ONE_ROUNDING
    assert not codec.decoded(encoded(values, block_size=None))[128:].any()


@each_format
@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan])
def test_an_overflow_spoils_its_block_and_no_other(backend, format, special):
    values = normal(384)
    values[200] = special
    finite = codec.decoded(encoded(values, format)).isfinite().view(3, 128)
    assert finite[0].all()
    assert not finite[1].any()
    assert finite[2].all()


@each_format
def test_kept_scales_saturate_finite_values_only(backend, format):
    values = torch.tensor([FLOAT32.max, -1e6, torch.inf, torch.nan] * 10)
    out = codec.decoded(unscaled(values, format)).view(10, 4)
    assert (out[:, :2] == torch.tensor([format.max, -format.max])).all()
    assert not out[:, 2:].isfinite().any()


@each_format
@each_dtype
@pytest.mark.parametrize("seed", [None, 1])
def test_the_ends_of_the_range_stay_finite(backend, format, dtype, seed):
    limits = torch.finfo(dtype)
    for magnitude in (limits.max, limits.tiny, limits.tiny * limits.eps, 0.0):
        values = torch.tensor([magnitude, -magnitude] * 64, dtype=dtype)
        out = torch.empty_like(values)
        codec.decode(stacked([encoded(values, format, seed=seed)] * 3), out, weight=1 / 3)
        assert out.isfinite().all()
        if magnitude >= limits.tiny or not magnitude:
            torch.testing.assert_close(out, values, rtol=2e-3, atol=0)


@each_format
def test_stochastic_rounding_is_seeded_and_unbiased(backend, format):
    for value, below, above in [(1.03, 1.0, 1 + 2**-format.mantissa_bits), (-1e-6, -0.002, 0.0)]:
        values = torch.full((40_000,), value)
        out = codec.decoded(unscaled(values, format, seed=1))
        assert len(out.unique()) == 2
        assert below <= out.min() < out.max() <= above
        assert abs(out.mean() - value) < 4 * out.std() / len(out) ** 0.5
    first, again, other = (encoded(normal(999), format, seed=seed).codes for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_recode_equals_decode_then_encode(backend):
    rows = stacked([encoded(normal(1001, seed=rank)) for rank in range(5)])
    fused = recoded(rows, weight=0.2, seed=3)
    expected = encoded(codec.decoded(rows, weight=0.2), seed=3 + 77)  # The segment's noise.
    assert_same_bits(fused.codes, expected.codes)
    assert_same_bits(fused.scales, expected.scales)


def test_kernels_write_nothing_outside_their_buffers(backend):
    for numel in (0, 1, 33, 130):
        blocks = block_count(numel, 128)
        codes, scales = (
            torch.full((numel + 2,), 7, dtype=torch.uint8),
            torch.full((blocks + 2,), 7.0),
        )
        out = torch.full((numel + 2,), 7.0, dtype=torch.bfloat16)
        coded = Coded(codes[1:-1], scales[1:-1], FORMATS["e4m3"], 128)
        codec.encode(normal(numel), coded)
        codec.decode(coded, out[1:-1])
        assert all(buffer[0] == buffer[-1] == 7 for buffer in (codes, scales, out))


def test_the_error_of_an_all_reduce_does_not_grow_with_the_ranks():
    errors = []
    for ranks in (2, 8, 64):
        inputs = [normal(8192, seed=rank) for rank in range(ranks)]
        total = recoded(stacked([encoded(values) for values in inputs]))
        errors.append(error(codec.decoded(total), torch.stack(inputs).double().sum(dim=0)))
    assert largest(errors) < min(0.04, errors[0] * 1.05)


@pytest.mark.parametrize("block_size", [128, 100, None])
def test_results_do_not_depend_on_the_thread_count(block_size):
    values, before, results = normal(300_007), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            coded = encoded(values, block_size=block_size, seed=1)
            results.append(codec.decoded(recoded(stacked([coded, coded]), seed=2)))
    finally:
        torch.set_num_threads(before)
    assert_same_bits(*results)


def test_native_kernels_release_the_gil():
    """Another thread gets to see a half-written output."""
    values = torch.ones(1 << 24)
    coded = codec.empty(len(values), FORMATS["e4m3"], 128, CPU)
    codes, halfway, done = coded.codes.numpy(), threading.Event(), threading.Event()

    def watch():
        while not done.is_set():
            if codes[0] and not codes[-1] and encoding:
                halfway.set()

    encoding, watcher = False, threading.Thread(target=watch)
    watcher.start()
    for _ in range(200):
        codes[:] = 0
        encoding = True
        codec.encode(values, coded)
        encoding = False
        if halfway.is_set():
            break
    done.set()
    watcher.join()
    assert halfway.is_set()


@pytest.mark.parametrize(
    ("values", "codes", "scales", "message"),
    [
        (torch.ones(256).double(), 256, 2, "float64"),
        (torch.ones(512)[::2], 256, 2, "contiguous values"),
        (torch.ones(256), 255, 2, "codes"),
        (torch.ones(256), 256, 1, "scales"),
    ],
)
def test_buffers_that_do_not_fit_are_refused(values, codes, scales, message):
    coded = Coded(torch.empty(codes, dtype=torch.uint8), torch.empty(scales), FORMATS["e4m3"], 128)
    with pytest.raises((TypeError, ValueError), match=message):
        codec.encode(values, coded)


def test_an_unknown_back_end_is_named(monkeypatch):
    monkeypatch.setenv("MSAMP_KERNELS", "cuda")
    with pytest.raises(ValueError, match=r"MSAMP_KERNELS.*'cuda'"):
        encoded(normal(8))


@pytest.mark.parametrize(
    ("code_bits", "scale_bytes", "block"), [(8, 4, 128), (4, 2, 32), (4, 2, 3)]
)
def test_payloads_keep_codes_and_scales_aligned_in_any_format(code_bits, scale_bytes, block):
    layout = Codec(FORMATS["e4m3"], block, code_bits, scale_bytes)
    assert layout.granule % block == layout.granule * code_bits % 8 == 0
    for numel in (1, 31, 33, 4097):
        codes, scales = -(-numel * code_bits // 8), -(-numel // block) * scale_bytes
        assert layout.scales_at(numel) % 16 == layout.nbytes(numel) % 16 == 0
        assert 0 <= layout.scales_at(numel) - codes < 16
        assert 0 <= layout.nbytes(numel) - layout.scales_at(numel) - scales < 16
