"""Recipe, quantize, cast and ScalingTensor."""

import copy
import dataclasses
import io
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checks import ONE_ROUNDING, assert_same_bits, error, normal

from msamp import Dtypes, Recipe, ScalingMeta, ScalingTensor, cast, quantize

E4M3, E5M2 = Dtypes.kfloat8_e4m3, Dtypes.kfloat8_e5m2
ERRORS = {E4M3: 0.03, E5M2: 0.06, Dtypes.kfloat16: 3e-4, Dtypes.kbfloat16: 2e-3, Dtypes.kfloat32: 0}
each_qtype = pytest.mark.parametrize("qtype", ERRORS, ids=str)


@pytest.mark.parametrize(
    "field",
    [
        {"format": "int4"},
        {"forward_format": "int4"},
        {"block_size": 0},
        {"block_size": 1.5},
        {"block_size": True},
        {"rounding": "up"},
        {"min_numel": -1},
    ],
    ids=str,
)
def test_a_recipe_is_checked_when_made(field):
    ((name, value),) = field.items()
    with pytest.raises((TypeError, ValueError), match=f"{name}.*{value}"):
        Recipe(**field)


def test_a_recipe_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Recipe().format = "e5m2"


def test_dtypes_tell_how_each_qtype_is_stored():
    stored = [torch.uint8, torch.uint8, torch.float16, torch.bfloat16, torch.float32]
    assert [Dtypes.get_dtype_from_qtype(qtype) for qtype in ERRORS] == stored
    assert [Dtypes.is_fp8_qtype(qtype) for qtype in ERRORS] == [True, True, False, False, False]


@pytest.mark.parametrize("block_size", [128, None])
def test_quantize_keeps_the_shape_of_any_tensor(block_size):
    for x in (normal(70, 33).t().requires_grad_(), normal(), normal(0, 3)):
        scaled = quantize(x, Recipe(block_size=block_size))
        assert (scaled.shape, scaled.numel(), scaled.value.dtype) == (
            x.shape,
            x.numel(),
            torch.uint8,
        )
        assert error(scaled.float(), x) < ONE_ROUNDING
        assert (scaled.half().dtype, scaled.bfloat16().dtype) == (torch.float16, torch.bfloat16)


def test_the_caller_can_supply_both_buffers():
    scaled, x = quantize(normal(40, 9)), normal(40, 9, seed=1)
    address = scaled.value.data_ptr()
    assert quantize(x, out=scaled) is scaled
    assert scaled.value.data_ptr() == address
    for out in (
        torch.empty(40, 9),
        torch.empty(9, 40).t(),
        torch.empty(40, 9, dtype=torch.float64),
    ):
        assert scaled.dequantize(out=out) is out
        assert_same_bits(out.float(), quantize(x).float())
    with pytest.raises(ValueError, match=r"\(9, 40\).*\(40, 9\)"):
        quantize(x.t(), out=scaled)
    with pytest.raises(ValueError, match=r"\(40, 9\).*\(360,\)"):
        scaled.dequantize(out=torch.empty(360))


def test_stochastic_rounding_is_new_each_time_and_leaves_torchs_generator_alone():
    x, recipe = normal(999), Recipe(rounding="stochastic")
    before = torch.get_rng_state()
    assert not torch.equal(quantize(x, recipe).value, quantize(x, recipe).value)
    assert torch.equal(torch.get_rng_state(), before)


@each_qtype
@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e20])
def test_cast_uses_one_power_of_two_scale(qtype, magnitude):
    x = normal(50, 40) * magnitude
    scaled = cast(x, qtype)
    assert scaled.value.dtype == Dtypes.get_dtype_from_qtype(qtype)
    assert math.log2(scaled.meta.scale_inv).is_integer()
    assert scaled.meta.scale * scaled.meta.scale_inv == 1
    assert scaled.meta.amax.tolist() == [x.abs().max()]
    assert error(scaled.float(), x) <= ERRORS[qtype]
    assert_same_bits(scaled.cast(E5M2).float(), cast(scaled.float(), E5M2).float())


def test_casts_scale_is_the_tightest_that_fits():
    scales = [cast(torch.tensor([x]), E4M3).meta.scale_inv for x in (448.0, 449.0, 224.0, 0.0)]
    assert scales == [1, 2, 0.5, 1]


@each_qtype
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_cast_keeps_both_ends_of_the_range_finite(qtype, dtype):
    for value in (torch.finfo(dtype).max, torch.finfo(dtype).tiny):
        x = torch.tensor([value, -value], dtype=dtype)
        assert error(cast(x, qtype).dequantize(dtype), x) < 0.13


@each_qtype
@pytest.mark.parametrize("special", [torch.inf, torch.nan])
def test_cast_shows_an_overflow_and_then_recovers(qtype, special):
    meta = ScalingMeta(qtype, window_size=3)
    assert cast(torch.tensor([1.0, special]), qtype, meta).has_inf_or_nan()
    assert cast(torch.tensor([1.0, 2.0]), qtype, meta).float().tolist() == [1, 2]
    assert not cast(torch.ones(2), qtype, meta).has_inf_or_nan()


def test_a_window_remembers_earlier_casts_and_leaves_them_intact():
    meta = ScalingMeta(E4M3, window_size=2)
    results = [cast(torch.tensor([x]), E4M3, meta) for x in (448.0, 7.0, 14.0, 896.0)]
    assert [scaled.meta.scale_inv for scaled in results] == [1, 1, 1 / 32, 2]
    assert [scaled.float().item() for scaled in results] == [448, 7, 14, 896]
    assert (meta.amax.tolist(), meta.scale) == ([896, 14], 0.5)


def _synced():
    rank = dist.get_rank()
    pair = dist.new_group([0, 1])
    x = torch.tensor([448.0 * 2**rank])
    scales = [cast(x, E4M3, sync=True).meta.scale_inv.item()]
    if rank < 2:
        scaled = cast(x, E4M3, ScalingMeta(E4M3, group=pair), sync=True)
        assert copy.deepcopy(scaled).meta.group is pair
        assert reloaded(scaled).meta.group is None
        scales.append(scaled.meta.scale_inv.item())
    for spoiled in range(3):
        assert cast(x * (torch.nan if rank == spoiled else 1), E4M3, sync=True).has_inf_or_nan()
    return scales


def test_sync_agrees_on_the_scale_in_the_group_nan_included(ranks):
    assert ranks(3).run(_synced) == [[4, 2], [4, 2], [4]]


@pytest.mark.parametrize("make", [quantize, lambda x: cast(x, Dtypes.kfloat16)])
def test_multiplying_changes_only_the_scale(make):
    scaled = make(normal(300))
    before = scaled.clone()
    assert scaled.mul_(-3).div_(torch.tensor(5.0)) is scaled
    assert torch.equal(scaled.value, before.value)
    torch.testing.assert_close(scaled.float(), before.float() * -0.6)
    with pytest.raises(TypeError, match="a number"):
        scaled.mul_(torch.ones(300))


def reloaded(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded, ScalingTensor.clone])
def test_copies_are_whole_and_independent(duplicate):
    x = normal(300)
    for scaled in (quantize(x), cast(x, E5M2, ScalingMeta(E5M2, window_size=4))):
        expected, description = scaled.float(), repr(scaled.meta)
        other = duplicate(scaled)
        scaled.mul_(2).value.zero_()
        assert_same_bits(other.float(), expected)
        assert repr(other.meta) == description


def test_format_1_still_loads():
    stored = torch.load(
        Path(__file__).parents[2] / "fixtures/scaling_tensor_v1.pt", weights_only=True
    )
    assert {name: t.qtype for name, t in stored.items()} == {
        "blocks": E4M3,
        "e5m2": E5M2,
        "float16": Dtypes.kfloat16,
    }
    for scaled in stored.values():
        assert scaled.float().tolist() == [[1, -2, 3.5], [448, 0, 7]]
    assert stored["e5m2"].meta.amax.tolist() == [448, 0]


def test_a_later_format_is_refused():
    meta = ScalingMeta(E4M3)
    with pytest.raises(ValueError, match="format 3"):
        meta.__setstate__(meta.__getstate__() | {"version": 3})


def test_a_tensor_can_be_built_from_codes_and_moved():
    codes = torch.tensor([5.0, -16.0]).to(torch.float8_e4m3fn).view(torch.uint8)
    for meta in (ScalingMeta(E4M3, scale=torch.tensor(4.0)), ScalingMeta(E4M3, scale_inv=0.25)):
        scaled = ScalingTensor(codes, meta)
        assert scaled.float().tolist() == [1.25, -4]
    assert scaled.to("cpu") is scaled
    moved = scaled.to("meta")
    assert {moved.value.device.type, moved.meta.scale_inv.device.type} == {"meta"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cast(torch.ones(2), "e4m3"), "qtype must be"),
        (lambda: cast(torch.ones(2).long(), E4M3), "int64"),
        (lambda: cast(torch.ones(2), E4M3, ScalingMeta(E5M2)), "e4m3.*e5m2"),
        (lambda: ScalingTensor(torch.ones(2), ScalingMeta(E4M3)), "uint8.*float32"),
        (lambda: ScalingTensor(torch.ones(9).byte(), ScalingMeta(E4M3, block_size=4)), "3 scales"),
        (lambda: ScalingMeta(E4M3, window_size=0), "window_size"),
        (lambda: quantize(torch.ones(2)).to(Dtypes.kfloat16), r"use cast\(\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_to_a_dtype_gives_values_and_a_factor_may_be_a_tensor_of_one():
    scaled = quantize(normal(300))
    before = scaled.float()
    assert_same_bits(scaled.to(torch.float32), before)
    assert_same_bits(scaled.mul_(torch.tensor([2.0])).to(torch.float32), 2 * before)
    assert_same_bits(scaled.div_(torch.tensor([[2.0]])).to(torch.bfloat16), before.bfloat16())
