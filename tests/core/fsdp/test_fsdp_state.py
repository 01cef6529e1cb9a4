"""What FSDP holds and saves with FP8 on: masters, checkpoints, memory and refusals."""

import copy

import fsdp_runs as runs
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import ONE_ROUNDING, error, largest, normal
from devices import DEVICE
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import msamp
from msamp.fsdp import FP8FlatParamHandle, FP8FullyShardedDataParallel, FsdpReplacer, enable_fp8
from msamp.optim import FSDPAdamW

both = pytest.mark.parametrize("generation", [1, 2])


def _assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)


def _read_masters(generation, **options):
    expected = runs.gpt().state_dict()
    model = runs.shard(runs.gpt(), generation, **options)
    with torch.no_grad():
        loss = model(runs.batch(0))  # It leaves rounded weights gathered in the root.
        for _ in range(2):  # The first reading writes back what it saw.
            if generation == 1:
                with FullyShardedDataParallel.summon_full_params(model):
                    _assert_equal(dict(model.named_parameters()), expected)
            _assert_equal(runs.masters(model), expected)
        assert model(runs.batch(0)) == loss
    if generation == 2:
        model.blocks[0].unshard()
        _assert_equal(model.blocks[0].up.weight.clone(), expected["blocks.0.up.weight"])
    assert msamp.stats()["fsdp_weights"]["exact"]["full parameters"] > 0


@pytest.mark.parametrize(
    ("generation", "options"),
    [
        (1, {}),
        (1, {"use_orig_params": False, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}),
        (1, {"mixed_precision": MixedPrecision(torch.bfloat16)}),
        (2, {}),
    ],
)
def test_full_parameters_are_exact_after_an_evaluation(ranks, generation, options):
    ranks(2).run(_read_masters, generation, **options)


def _from_meta(generation):
    with torch.device("meta"):
        model = runs.gpt()
    model = runs.shard(model, generation)
    if generation == 2:
        model.to_empty(device=DEVICE)
    options = states.StateDictOptions(full_state_dict=True)
    states.set_model_state_dict(model, runs.gpt().state_dict(), options=options)
    _assert_equal(runs.update(model)[0], runs.update(runs.shard(runs.gpt(), generation))[0])


@both
def test_a_model_made_on_the_meta_device_trains_alike(ranks, generation):
    ranks(2).run(_from_meta, generation)


def _state_bytes(generation):
    model = runs.gpt(128, depth=1).bfloat16()
    count = sum(p.numel() for p in model.parameters())
    model = runs.shard(model, generation)
    optimizer = FSDPAdamW(model.parameters())
    runs.train(model, optimizer, [0])
    held = [(p, p.grad, optimizer.state.get(p)) for p in model.parameters()]
    tensors = (t for t in torch.utils._pytree.tree_leaves(held) if t is not None)
    storages = [getattr(t, "_local_tensor", t).untyped_storage() for t in tensors]
    return sum({s.data_ptr(): s.nbytes() for s in storages}.values()) / count


@both
def test_bf16_shards_and_low_bit_adam_take_seven_bytes_a_parameter(ranks, generation):
    found = sum(ranks(2).run(_state_bytes, generation))
    print(f"{found:.3f} bytes a parameter")
    assert 7 < found <= 7.2


def _two_layers(gemm=False):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Linear(256, 255, bias=False))
    layers.head = nn.Identity()  # Or the last linear layer would be taken for it.
    return FsdpReplacer.replace(layers, gemm=gemm, include_head=True)


def _kept_weight():
    model, saved = runs.shard(_two_layers(), 2, replace=False), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = model(normal(3, 256))
    weight = model[1].weight
    assert [t.numel() for t in saved if type(t) is torch.Tensor] == [3 * 256] * 2  # The inputs.
    assert 0.01 < error(weight, _two_layers()[1].weight) < ONE_ROUNDING
    with (
        torch.no_grad(),
        pytest.raises(RuntimeError, match="cannot change a gathered one-byte weight"),
    ):
        weight.mul_(2)
    (buffer,) = model._get_fsdp_state()._fsdp_param_group.fsdp_params[1].all_gather_outputs
    nbytes = buffer.untyped_storage().nbytes()
    output.sum().backward()
    with pytest.raises(RuntimeError, match="was freed"):
        weight.sum()
    return nbytes / weight.numel()


def test_an_fp8_linears_gathered_weight_takes_one_byte(ranks):
    assert all(1 < found < 1.04 for found in ranks(2).run(_kept_weight))


def _inference_after_training():
    from transformers.pytorch_utils import Conv1D

    model = runs.shard(nn.Sequential(Conv1D(64, 64), Conv1D(64, 64)), 2)
    model(normal(3, 64)).sum().backward()
    with torch.no_grad():
        expected = model(normal(3, 64))
    with torch.inference_mode():
        _assert_equal(model(normal(3, 64)), expected)


def test_a_kept_weight_serves_inference_mode(ranks):
    ranks(2).run(_inference_after_training)


def _fp8_matmul():
    x = torch.cat([normal(8, 256), -normal(8, 256)])  # A mean would meet the unrounded weight.
    model = runs.shard(_two_layers(gemm=True), 2, replace=False)
    return error(model(x), _two_layers(gemm=True)(x))


def test_an_fp8_matmul_does_not_round_a_gathered_weight_again(ranks):
    assert largest(ranks(2).run(_fp8_matmul)) < ONE_ROUNDING / 10


def _members():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(67, 61), nn.LayerNorm(61))
    weight = layers[0].weight.detach().flatten().clone()
    (handle,) = runs.shard(layers, 1).fp8_handles
    assert isinstance(handle, FP8FlatParamHandle)
    first, bias, *_ = handle.members.values()
    assert (first.name, first.shape, first.format) == ("0.weight", (61, 67), "e4m3")
    assert (first.unsharded, first.padding, bias.unsharded.start) == (slice(0, 4087), 1, 4088)
    assert first.sharded == (slice(0, 2139), slice(0, 1948))
    assert (bias.format, bias.exact_because) == (None, "one-dimensional")
    pieces = [
        torch.stack([block.abs().max() / 448 for block in piece.split(128)])
        for piece in weight.split(2139)
    ]
    torch.testing.assert_close(handle.scales("0.weight"), pieces[dist.get_rank()])
    torch.testing.assert_close(handle.scales("0.weight", unsharded=True), torch.cat(pieces))
    with pytest.raises(ValueError, match="expected a rounded member"):
        handle.scales("0.bias")


def test_a_handle_knows_its_members(ranks):
    ranks(2).run(_members)


def _refusals():
    with pytest.raises(ValueError, match="fully_shard"):
        enable_fp8(runs.gpt())
    with pytest.raises(TypeError, match="Recipe"):
        FP8FullyShardedDataParallel(runs.gpt(), recipe="e4m3")
    model = runs.shard(runs.gpt(), 2, None)
    model.blocks[1].set_custom_all_gather(object())
    with pytest.raises(ValueError, match="custom all-gather"):
        enable_fp8(model)
    assert not msamp.decisions(model)  # The refused call changed no unit.
    model = runs.shard(runs.gpt(), 2, None)
    del model._get_fsdp_state()._fsdp_param_group._all_gather_comm
    with pytest.raises(RuntimeError, match=r"no _all_gather_comm.*tested with torch 2\.11"):
        enable_fp8(model)


def test_bad_input_is_refused_with_its_cause(ranks):
    ranks(2).run(_refusals)


def _save_or_resume(generation, folder, resume):
    """Return the whole state after two steps, and the masters after a third."""
    model = runs.shard(runs.gpt(depth=1), generation)
    optimizer = FSDPAdamW(model.parameters(), lr=0.01)

    def checkpoint(**options):
        found = states.get_state_dict(model, optimizer, options=states.StateDictOptions(**options))
        return {"model_state_dict": found[0], "optim_state_dict": found[1]}

    if resume:
        loaded = checkpoint()
        dcp.load(loaded, checkpoint_id=folder)
        states.set_state_dict(model, optimizer, **loaded)
    else:
        runs.train(model, optimizer, [0, 1])
        with torch.no_grad():
            model(runs.batch(9))
        dcp.save(checkpoint(), checkpoint_id=folder)
    weights, moments = copy.deepcopy(checkpoint(full_state_dict=True)).values()
    runs.train(model, optimizer, [2])
    return weights, moments["state"], runs.masters(model)


def test_a_checkpoint_resumes_to_the_bit_and_loads_on_more_ranks(ranks, tmp_path):
    def on(size, resume):
        return [ranks(size).run(_save_or_resume, g, tmp_path / str(g), resume)[0] for g in (1, 2)]

    unbroken = on(2, resume=False)
    _assert_equal(on(2, resume=True), unbroken)
    for (weights, moments, _), expected in zip(on(3, resume=True), unbroken, strict=True):
        _assert_equal(weights, expected[0])
        # In new blocks, only values at the bottom of a block's range can change.
        torch.testing.assert_close(moments, expected[1], rtol=1e-3, atol=1e-6)


def _from_stock_adam(folder):
    stock = runs.shard(runs.gpt(depth=1), 2, None)
    theirs = torch.optim.AdamW(stock.parameters())
    runs.train(stock, theirs, [0, 1])
    dcp.save({"optimizer": states.get_optimizer_state_dict(stock, theirs)}, checkpoint_id=folder)
    model = runs.shard(runs.gpt(depth=1), 2)
    ours, weight = FSDPAdamW(model.parameters()), model.head.weight
    loaded = {"optimizer": states.get_optimizer_state_dict(model, ours)}
    step = int(ours.state[weight]["step"])
    dcp.load(loaded, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert ours.state[weight]["step"] == step  # Or the old moments would go on under a late step.
    states.set_optimizer_state_dict(model, ours, loaded["optimizer"])
    assert ours.state[weight]["step"] == 2
    expected = theirs.state[stock.head.weight]["exp_avg"].to_local()
    assert error(ours.get_moment(weight, "exp_avg").to_local(), expected) < ONE_ROUNDING


def test_a_stock_adams_checkpoint_loads_whole_and_only_when_it_is_set(ranks, tmp_path):
    ranks(2).run(_from_stock_adam, tmp_path)


def _overflow_on_one_rank():
    model = FullyShardedDataParallel(nn.Linear(16, 16).half(), device_id=DEVICE)
    optimizer, scaler = (
        FSDPAdamW(model.parameters()),
        ShardedGradScaler(DEVICE.type, init_scale=4.0),
    )
    (shard,) = model.parameters()
    before = shard.detach().clone()
    scaler.scale(model(torch.ones(2, 16).half()).float().sum()).backward()
    if dist.get_rank() == 0:
        shard.grad[0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    return torch.equal(shard, before), scaler.get_scale()


def test_every_rank_skips_a_float16_step_that_overflows_on_one(ranks):
    assert ranks(2).run(_overflow_on_one_rank) == [(True, 2.0)] * 2
