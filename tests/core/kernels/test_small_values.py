"""No weight freezes beside a larger one, and no zero moves: in the kernels, and in training."""

import ml_dtypes
import numpy as np
import pytest
import torch
from checks import assert_same_bits, error, heavy_tailed, normal, on_the_wire
from kernel_cases import encoded, recoded, stacked
from magnitudes import RATIOS, assert_all_columns_move, stepper
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp import Recipe
from msamp._formats import Codec
from msamp._kernels import codec

each_format = pytest.mark.parametrize("format", ["e4m3", "int8"])


def _by_ml_dtypes(block, dtype, largest):
    scale = block.abs().max() / largest
    codes = (block * scale.reciprocal()).numpy().astype(dtype)
    return torch.from_numpy(codes.astype(np.float32)) * scale


@pytest.mark.parametrize(
    ("small", "dtype", "largest"),
    [
        (0.0, ml_dtypes.float8_e4m3fn, 448),
        (1 / 2.99e5, ml_dtypes.float8_e4m3fn, 448),
        (1 / 3.01e5, ml_dtypes.float8_e5m2, 57344),
        (-1e-9, ml_dtypes.float8_e5m2, 57344),
    ],
)
def test_a_block_is_e5m2_if_its_nonzero_values_span_over_3e5(backend, small, dtype, largest):
    block = normal(128).sign() * (normal(128, seed=1).abs() / 10 + 0.1)
    block[3], block[77] = 1, small
    got = on_the_wire(block)
    assert_same_bits(got, _by_ml_dtypes(block, dtype, largest))
    assert (got[77] != 0) == (small != 0)
    plain = _by_ml_dtypes(block, ml_dtypes.float8_e4m3fn, 448)
    assert_same_bits(msamp.quantize(block).float(), plain)


def test_a_tapered_code_is_a_float_that_loses_a_bit_with_each_factor_of_16(backend):
    grid = [0, 1, 16, 64]
    for bits in range(5):
        steps = [1 + step / 2**bits for step in range(2**bits)]
        grid += [2 ** (8 + 4 * bits + power) * step for power in range(4) for step in steps]
    grid = torch.tensor(grid) * 2**-21
    coded = encoded(torch.cat([grid, -grid]), Codec.on_the_wire("int8", 128).format)
    assert coded.codes.view(torch.int8).tolist() == [*range(128), *range(0, -128, -1)]
    assert codec.decoded(coded).tolist() == [*grid.tolist(), *(-grid).tolist()]


@each_format
@pytest.mark.parametrize("seed", [None, 1])
def test_a_sum_keeps_its_zeros_and_its_small_values(backend, format, seed):
    factors = torch.ones(8, 128)
    factors[0, 5], factors[1, 9], factors[2, 1], factors[3, ::2], factors[4] = 1e5, 1e-5, 0, 0, 0
    terms = [(normal(8, 128, seed=rank).abs() + 1).mul(factors).flatten() for rank in range(3)]
    wire = Codec.on_the_wire(format, 128).format
    total = codec.decoded(recoded(stacked([encoded(t, wire, seed=seed) for t in terms]), seed=seed))
    assert torch.equal(total == 0, sum(terms) == 0)
    assert ((total - sum(terms)).abs() <= sum(terms) * (0.6 if seed is None else 1.5)).all()


def test_int8_has_at_most_half_the_defaults_error_and_quantize_keeps_zeros():
    for values in (normal(1 << 16), heavy_tailed(1 << 16)):
        int8, default = (error(on_the_wire(values, Recipe(f)), values) for f in ("int8", "e4m3"))
        assert int8 < 0.52 * default
    values[::200] = 0
    assert not msamp.quantize(values, Recipe("int8")).float()[::200].any()


@pytest.mark.parametrize("second", [torch.float16, torch.float32], ids=str)
def test_low_bit_adam_moves_every_column(second):
    def low_bit(*args, **kwargs):
        return msamp.LBAdamW(*args, exp_avg_sq_dtype=second, **kwargs)

    assert_all_columns_move(lambda model: (stepper(model, low_bit), model.values), RATIOS, 0.95)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "fsdp1": lambda model: FullyShardedDataParallel(model, device_id="cpu", use_orig_params=True),
    "fsdp2": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))),
}


def _wrapped(wrapper, format):
    def start(model):
        wrapped = WRAPPERS[wrapper](model)
        msamp.enable(wrapped, Recipe(format))

        def weights():
            if wrapper != "fsdp1":
                return model.values()
            with FullyShardedDataParallel.summon_full_params(wrapped):
                return model.values()

        return stepper(wrapped, msamp.LBAdamW), weights

    assert_all_columns_move(start, least={"e4m3": 0.95, "int8": 0.8}[format])


@each_format
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_every_wrapper_moves_every_column(ranks, wrapper, format):
    ranks(2).run(_wrapped, wrapper, format)
