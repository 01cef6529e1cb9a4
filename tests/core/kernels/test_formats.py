"""The int8 and E2M1 formats in one process: recipes, kernels and stored tensors."""

import dataclasses
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from checks import assert_same_bits, error, heavy_tailed, normal
from kernel_cases import encoded, recoded, stacked

import msamp
from msamp import DistOp, Dtypes, Recipe, ScalingTensor, TensorDist, quantize
from msamp._formats import FLOAT_DTYPES, FORMATS
from msamp._kernels import codec, rotation

INT8, E2M1 = Recipe("int8"), Recipe("e2m1")
ONE_ROUNDING = {"int8": 0.008, "e2m1": 0.12}
each_recipe = pytest.mark.parametrize("recipe", [INT8, E2M1], ids=["int8", "e2m1"])
each_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)


def test_each_format_has_its_own_block_size_and_forward_format():
    assert [Recipe(name).block_size for name in FORMATS] == [128, 128, 128, 32, 128]
    assert [Recipe(name).for_forward().format for name in FORMATS] == [
        "e4m3",
        "e5m2",
        "int8",
        "int8",
        "int8",
    ]
    assert Recipe("e2m1", 16, min_numel=5).for_forward() == Recipe("int8", 128, min_numel=5)
    assert Recipe("int8", 64).for_forward().block_size == 64
    assert Recipe(block_size=None, forward_format="int8").for_forward().block_size == 128
    assert Recipe("e2m1", 16, forward_format="e2m1").for_forward().block_size == 16
    assert dataclasses.replace(Recipe(), format="e2m1").for_forward().format == "int8"


@pytest.mark.parametrize(
    ("format", "size"),
    [("int8", 96), ("int8", 16), ("int8", 2048), ("int8", None), ("e2m1", 33), ("e2m1", None)],
)
def test_a_block_size_that_does_not_suit_the_format_is_refused(format, size):
    with pytest.raises(ValueError, match=f"{format}.*block_size.*{size}"):
        Recipe(format, size)


def test_a_recipe_that_0_1_1_pickled_loads():
    saved = (
        b"ccopy_reg\n_reconstructor\n(cmsamp._formats\nRecipe\nc__builtin__\nobject\nNtR(dVformat\n"
        b"Ve5m2\nsVblock_size\nI64\nsVrounding\nVnearest\nsVmin_numel\nI7\nsb."
    )
    assert {pickle.loads(saved).for_forward()} == {Recipe("e5m2", 64, min_numel=7)}


def test_e2m1_matches_ml_dtypes_on_and_beside_every_tie(backend):
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    ties = (grid[:-1] + grid[1:]) / 2
    values = torch.cat([grid, ties, ties.nextafter(grid[:-1]), ties.nextafter(grid[1:]), grid[5:]])
    values = torch.cat([values, -values])
    expected = values.numpy().astype(ml_dtypes.float4_e2m1fn)
    stored, codes = quantize(values, E2M1), torch.from_numpy(expected.view(np.uint8))
    assert stored.meta.scale_inv.tolist() == [1, 1]
    assert_same_bits(stored.value, codes[::2] | codes[1::2] << 4)
    assert_same_bits(stored.float(), torch.from_numpy(expected.astype(np.float32)))


def test_int8_is_signs_then_a_hadamard_matrix(backend):
    matrix = torch.ones(1, 1).double()
    while len(matrix) < 128:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = rotation.unrotate(torch.eye(128)[:1])[0]
    assert 48 < (signs == 1).sum() == 128 - (signs == -1).sum() < 80
    values = heavy_tailed(5, 128)
    stored, expected = quantize(values, INT8), (values * signs).double() @ matrix / 128
    scales = stored.meta.scale_inv[:, None]
    torch.testing.assert_close(scales, -expected.abs().amax(1, keepdim=True).float() / 127)
    assert (stored.value.view(torch.int8) - expected / scales).abs().max() < 0.501


def test_int8_has_a_quarter_of_e4m3s_error_on_heavy_tails():
    values = heavy_tailed(1 << 16)
    found = [error(quantize(values, recipe).float(), values) for recipe in (INT8, Recipe())]
    assert found[0] < 0.29 * found[1]


@each_recipe
@pytest.mark.parametrize("numel", [1, 2, 31, 33, 127, 129, 1023, 1153])
def test_tails_are_right_and_nothing_is_written_beyond_them(backend, recipe, numel):
    values = normal(numel).sign() * (normal(numel, seed=1).abs() + 1)
    like = quantize(values, recipe)._coded()
    buffers = [t.new_full((len(t) + 2,), 7) for t in (like.codes, like.scales, values)]
    coded = like._replace(codes=buffers[0][1:-1], scales=buffers[1][1:-1])
    codec.encode(values, coded)
    codec.decode(coded, out := buffers[2][1:-1])
    assert all(buffer[0] == buffer[-1] == 7 for buffer in buffers)
    assert (out - values).abs().max() < {"int8": 0.06, "e2m1": 0.9}[recipe.format]
    assert error(out, values) < ONE_ROUNDING[recipe.format]


@pytest.mark.parametrize("block_size", [32, 128, 256])
@pytest.mark.parametrize("interpreted_stride", [15, pytest.param(1, marks=pytest.mark.soak)])
def test_a_run_of_32_zeros_stays_zero_wherever_it_lies(backend, block_size, interpreted_stride):
    places = torch.arange(512)
    starts = places[: 257 : interpreted_stride if backend == "triton" else 1, None]
    run = (places >= starts) & (places < starts + 32)
    terms = [normal(*run.shape, seed=rank).masked_fill(run, 0).flatten() for rank in range(2)]
    rows = [encoded(term, FORMATS["int8"], block_size, seed=1) for term in terms]
    total = codec.decoded(recoded(stacked(rows)))
    assert not total[run.flatten()].any()
    assert error(total, sum(terms)) < 0.012


def test_rotated_and_plain_rows_add_up(backend):
    terms = [heavy_tailed(1024, seed=rank) for rank in range(3)]
    terms[0][100:400] = terms[1][300:600] = 0
    rows = stacked([encoded(term, FORMATS["int8"]) for term in terms])
    assert (rows.scales < 0).sum(0).tolist() == [2, 2, 1, 1, 2, 3, 3, 3]
    total = recoded(rows)
    assert (total.scales < 0).tolist() == [True] * 3 + [False] + [True] * 4  # Where a sum is 0.
    assert error(codec.decoded(total), sum(terms)) < 0.012


@each_recipe
@each_dtype
@pytest.mark.parametrize("seed", [None, 1])
def test_an_average_at_the_end_of_the_range_stays_finite(backend, recipe, dtype, seed):
    shares = torch.cat([normal(256).sign(), normal(256).tanh(), normal(256).tanh() / 4])
    shares[256:512:32], shares[512::32] = 1, 1 / 4.01
    values = (shares.double().clamp(-1, 1) * torch.finfo(dtype).max).to(dtype)
    row = encoded(values, FORMATS[recipe.format], recipe.block_size, seed=seed)
    codec.decode(stacked([row] * 3), out := torch.empty_like(values), weight=1 / 3)
    assert error(out, values) < 1.5 * ONE_ROUNDING[recipe.format]


@each_recipe
def test_scaling_by_a_power_of_two_changes_only_the_scales(recipe):
    values = heavy_tailed(1024)
    for factor in (2.0**-100, 2.0**15, 2.0**110):
        assert_same_bits(quantize(values * factor, recipe).value, quantize(values, recipe).value)


@each_recipe
@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan])
def test_an_overflow_spoils_its_block_and_no_other(backend, recipe, special):
    values = normal(3, recipe.block_size)
    values[1, 20] = special
    finite = quantize(values, recipe).float().isfinite()
    assert finite.sum(1).tolist() == [recipe.block_size, 0, recipe.block_size]


@each_recipe
def test_stochastic_rounding_is_unbiased(backend, recipe):
    torch.manual_seed(0)
    values = heavy_tailed(128)
    draws = quantize(values.repeat(900, 1), dataclasses.replace(recipe, rounding="stochastic"))
    assert error(draws.float().mean(0), values) < error(draws.float()[0], values) / 20


@each_recipe
def test_results_do_not_depend_on_the_thread_count(recipe):
    values, before, results = normal(300_007), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(quantize(values, recipe).float())
    finally:
        torch.set_num_threads(before)
    assert_same_bits(*results)


@each_recipe
def test_a_stored_tensor_has_the_shape_and_the_operations_of_any_other(recipe):
    values = normal(33, 129)
    stored = quantize(values, recipe)
    nbytes = stored.value.nbytes + stored.meta.scale_inv.nbytes
    assert 8 * nbytes / values.numel() == pytest.approx(4.5 if recipe is E2M1 else 8.25, abs=0.01)
    assert (stored.shape, stored.numel()) == (values.shape, values.numel())
    real = stored.float()
    for same in (
        stored.clone(),
        pickle.loads(pickle.dumps(stored)),
        quantize(values, recipe, out=stored),
    ):
        assert_same_bits(same.dequantize(torch.float64), real.double())
    assert stored.to("meta").shape == values.shape
    assert torch.equal(stored.clone().mul_(-2).float(), real * -2)
    assert torch.equal(stored.clone().div_(torch.tensor(-4.0)).float(), real / -4)
    assert error(stored.cast(Dtypes.kbfloat16).float(), real) < 0.003
    assert not stored.has_inf_or_nan()
    with pytest.raises(ValueError, match="cannot have shape"):
        ScalingTensor(stored.value, stored.meta, shape=(5,))


def test_format_2_still_loads():
    path = Path(__file__).parents[2] / "fixtures/scaling_tensor_v2.pt"
    saved = torch.load(path, weights_only=True)
    values = torch.arange(1.0, 136).view(3, 45)
    for name, stored in saved.items():
        assert stored.meta.__getstate__()["version"] == 2
        assert error(stored.float(), values) < ONE_ROUNDING[name]
        assert_same_bits(stored.value, quantize(values, Recipe(name)).value)
    assert [*saved] == ["int8", "e2m1"]
    assert quantize(values).meta.__getstate__()["version"] == 1


@each_recipe
def test_what_has_no_blocks_refuses_them_by_name(recipe):
    stored = quantize(normal(256), recipe)
    for call in (
        lambda: msamp.cast(normal(4), stored.qtype),
        lambda: DistOp.all_reduce(stored.value, stored.qtype),
        lambda: DistOp.enable_fp8(stored.qtype),
        lambda: TensorDist.all_reduce_sum(stored),
        lambda: msamp.nn.LinearReplacer.replace(torch.nn.Linear(2, 2), stored.qtype),
        lambda: msamp.ScalingMeta(stored.qtype),
    ):
        with pytest.raises((ValueError, RuntimeError), match=recipe.format):
            call()
