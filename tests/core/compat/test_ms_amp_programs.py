"""Names that MS-AMP's programs use, used as they do."""

import copy
import importlib

import pytest
import torch
import torch.distributed as dist
from checks import assert_replicated, assert_same_bits, error, normal
from msamp.common.dtype.dtypes import Dtypes, QType
from msamp.common.tensor.tensor import ScalingTensor, TorchOverider
from msamp.nn.linear import FP8Linear
from msamp.operators.dist_op.dist_op import DistOp
from torch import nn

import msamp
from msamp.common.utils import DistUtil
from msamp.optim import DSAdam, LBAdamWBase, LBOptimizer

E4M3 = Dtypes.kfloat8_e4m3


@pytest.mark.parametrize(
    ("path", "name", "home"),
    [
        ("msamp", "clip_grad_norm_", "msamp.nn"),
        ("msamp", "LinearReplacer", "msamp.nn"),
        ("msamp", "LBAdam", "msamp.optim"),
        ("msamp", "LBAdamW", "msamp.optim"),
        ("msamp.fsdp.flat_param", "FP8FlatParamHandle", "msamp.fsdp"),
        ("msamp.fsdp.fully_sharded_data_parallel", "FP8FullyShardedDataParallel", "msamp.fsdp"),
        ("msamp.fsdp.replacer", "FsdpReplacer", "msamp.fsdp"),
        ("msamp.common.tensor.tensor_dist", "TensorDist", "msamp"),
        ("msamp.common.tensor.meta", "ScalingMeta", "msamp"),
        ("msamp.optim.adamw", "LBAdamW", "msamp.optim"),
    ],
)
def test_paths_lead_to_the_same_objects(path, name, home):
    assert getattr(importlib.import_module(path), name) is getattr(
        importlib.import_module(home), name
    )


def test_a_scaling_tensor_has_a_tensors_small_methods():
    scaled = msamp.cast(normal(3, 5), E4M3)
    real = scaled.float()
    assert isinstance(scaled.qtype, QType)
    assert (scaled.dtype, scaled.size(), scaled.size(1), len(scaled)) == (torch.uint8, (3, 5), 5, 3)
    assert (scaled.max(), scaled.min()) == (real.max(), real.min())
    assert_same_bits(scaled.t().contiguous().float(), real.t())
    assert msamp.cast(torch.tensor(1.0), E4M3)  # It is true, as in 0.1, though it has no length.
    overflowed = msamp.cast(real / 0, E4M3)
    assert_same_bits(overflowed.zero_().float(), torch.zeros(3, 5))
    with pytest.raises(ValueError, match="one scale"):
        msamp.quantize(real).t()


def test_override_adds_cast_and_torchs_functions():
    assert not hasattr(torch.Tensor, "cast")
    TorchOverider.override()
    try:
        scaled, x = normal(4, 4).cast(E4M3), normal(4, 4)
        assert_same_bits(scaled.float(), msamp.cast(x, E4M3).float())
        assert x.half().qtype is Dtypes.kfloat16
        assert torch.equal(torch.zeros_like(scaled), torch.zeros(4, 4))
        assert torch.equal(torch.ones_like(scaled), torch.ones(4, 4))
        assert torch.is_floating_point(scaled) == scaled.is_floating_point()
        for gradients, overflows in (([scaled.clone(), x.clone()], 0), ([(x / 0).cast(E4M3)], 1)):
            found = torch.zeros(1)
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, torch.tensor([0.25]))
            assert found == overflows
            if not overflows:
                assert_same_bits(gradients[0].float(), scaled.float() / 4)
                assert_same_bits(gradients[1], x / 4)
        with pytest.raises(TypeError, match="ScalingTensor"):
            torch.exp(scaled)
    finally:
        del torch.Tensor.cast, torch.Tensor.qtype, ScalingTensor.__torch_function__


def test_fp8_linear_takes_ms_amps_keywords():
    layer = FP8Linear(8, 4, use_bias=False, weight_qtype=Dtypes.kfloat16)
    assert (layer.bias, layer.weight.dtype) == (None, torch.float16)
    assert layer(normal(2, 8)).dtype == torch.float32
    with pytest.raises(TypeError, match=r"pass weight_qtype=Dtypes\.kfloat16"):
        FP8Linear(8, 4, True, Dtypes.kfloat16)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].use_fp32_linear = True
    assert [type(layer) for layer in msamp.LinearReplacer.replace(model)][:2] == [
        nn.Linear,
        FP8Linear,
    ]


@pytest.mark.parametrize("kind", [LBAdamWBase, msamp.LBAdam, DSAdam])
def test_float16_weights_train_under_a_grad_scaler(kind):
    plain = msamp.LinearReplacer.replace(nn.Linear(16, 16), Dtypes.kfloat16)
    scaled, scaler = copy.deepcopy(plain), torch.amp.GradScaler("cpu", init_scale=2.0**8)
    optimizers = [
        kind(m.parameters(), lr=0.01, weight_decay=0.1, tensor_scale=True) for m in (plain, scaled)
    ]
    for step, size in enumerate((1.0, torch.inf, 1.0)):
        x = normal(4, 16, seed=step)
        if size == 1:
            plain(x).sum().backward()
            optimizers[0].step()
        scaler.scale(scaled(x).sum() * size).backward()
        optimizers[1].all_reduce_grads(scaled)
        scaler.step(optimizers[1])
        scaler.update()
        for optimizer in optimizers:
            optimizer.zero_grad()
    assert scaler.get_scale() == 2**7
    assert_same_bits(scaled.weight, plain.weight)
    assert_same_bits(
        *(
            o.get_moment(m.weight, "exp_avg")
            for o, m in zip(optimizers, (plain, scaled), strict=True)
        )
    )


def test_optimizers_honour_or_refuse_ms_amps_settings():
    weight = nn.Parameter(torch.ones(4))
    with pytest.raises(ValueError, match="tensor_scale=False"):
        msamp.LBAdamW([weight], tensor_scale=False)
    with pytest.raises(ValueError, match="betas"):
        msamp.LBAdamW([weight], 1e-3, False)  # MS-AMP has bias_correction there.
    optimizer, weight.grad = DSAdam([weight], set_grad_none=False), torch.ones(4)
    optimizer.zero_grad()
    assert_same_bits(weight.grad, torch.zeros(4))
    optimizer.set_grad_none = True
    optimizer.zero_grad()
    assert weight.grad is None

    class Halving(LBOptimizer):
        def lb_step(self, closure=None):
            self.param_groups[0]["params"][0].data /= 2

    Halving([weight], {}).step()
    assert weight.tolist() == [0.5] * 4
    assert isinstance(optimizer, LBOptimizer)


def _on_ranks():
    rank = dist.get_rank()
    assert DistUtil.is_main_process() == (rank == 0)
    torch.manual_seed(rank)
    model = nn.Linear(64, 64, bias=False)
    own = model.weight.detach().half()
    assert torch.equal(msamp.LinearReplacer.replace(model, Dtypes.kfloat16).weight, own)
    msamp.LinearReplacer.replace(model, Dtypes.kfloat32, src_rank=1, group=dist.group.WORLD)
    assert_replicated(model.weight)
    assert torch.equal(model.weight, own.float()) == (rank == 1)
    model(torch.full((1, 64), rank + 1.0)).sum().backward()
    msamp.LBAdamW(model.parameters()).all_reduce_grads(model)
    assert_same_bits(model.weight.grad, torch.full((64, 64), 1.5))

    codes = torch.full((4,), 1.5).to(torch.float8_e4m3fn)
    DistOp.lib.enable_fp8_e4m3()
    dist.all_reduce(codes.view(torch.uint8))
    DistOp.lib.disable_fp8()
    assert error(codes.float(), torch.full((4,), 3.0)) == 0


def test_broadcasts_gradients_and_the_library_on_two_ranks(ranks):
    ranks(2).run(_on_ranks)


def test_lib_path_is_the_native_library(monkeypatch):
    assert DistOp.lib_path == importlib.import_module("msamp._kernels._C").__file__
    monkeypatch.setattr(DistOp, "lib_path", "libmsamp_dist.so")
    with pytest.raises(RuntimeError, match=r"libmsamp_dist\.so"):
        DistOp.load_dist_lib()


def test_a_copy_of_an_optimizer_clears_gradients_the_same_way():
    optimizer = msamp.LBAdam(nn.Linear(2, 2).parameters(), set_grad_none=False)
    assert copy.deepcopy(optimizer).set_grad_none is False
