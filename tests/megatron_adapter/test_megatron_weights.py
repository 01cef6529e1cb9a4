"""The parameter gather as differences: masters, replicas and checkpoints."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, error
from megatron_runs import OVERLAPPED, SHARDED, Run, gpt, layout

import msamp

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def _owned_weights(run):
    """Return the model's values of this rank's shard, in the order of the masters."""
    (optimizer,) = run.optimizer.chained_optimizers
    groups = zip(optimizer.model_fp32_groups, optimizer.model_float16_groups, strict=True)
    params = [param for fp32, halves in groups for param in fp32 + halves]
    spans = [optimizer._get_model_param_range_map(param)["param"] for param in params]
    values = [p.detach().flatten()[s.start : s.end] for p, s in zip(params, spans, strict=True)]
    vectors = [torch.full((s.size,), p.dim() == 1) for p, s in zip(params, spans, strict=True)]
    return torch.cat(values), torch.cat(vectors)


def _same_gradients(dtype, before_optimizer):
    with layout():
        settings = {"ddp": SHARDED, "dtype": dtype}
        stock = Run(**settings)
        fp8 = Run(
            {"recipe": msamp.Recipe(min_numel=0)}, **settings, before_optimizer=before_optimizer
        )
        for step in range(4):
            fp8.backward(step)
            stock.model.buffers[0].grad_data.copy_(fp8.model.buffers[0].grad_data)
            before = stock.weights().float()
            fp8.optimizer.step()
            stock.optimizer.step()
            assert_same_bits(fp8.masters(), stock.masters())
            # Errors do not add up: the weights are behind by one rounding of the last update.
            assert 0 < error(fp8.weights() - before, stock.weights() - before) < 0.04
        weights, vectors = _owned_weights(fp8)
        assert_same_bits(weights[vectors], fp8.masters()[vectors].to(dtype))
        fp8.assert_replicas_identical()


@DTYPES
@pytest.mark.parametrize("before_optimizer", [False, True])
def test_masters_and_vectors_are_untouched(ranks, dtype, before_optimizer):
    ranks(2).run(_same_gradients, dtype, before_optimizer)


def _experts(dtype, ddp):
    with layout():
        stock, fp8 = (Run(options, ddp, experts=True, dtype=dtype) for options in (None, {}))
        assert len(fp8.optimizer.chained_optimizers) == 2
        start = stock.weights().float()
        for step in range(2):
            msamp.reset_stats()
            stock.train([step]), fp8.train([step])
            assert error(fp8.weights() - start, stock.weights() - start) < 0.15
        traffic = msamp.stats()["megatron_parameters"]
        fp8.assert_replicas_identical()
        return traffic


@DTYPES
@pytest.mark.parametrize("ddp", [SHARDED, OVERLAPPED], ids=["blocking", "overlapped"])
def test_experts_get_their_update_at_once_and_as_fp8(ranks, dtype, ddp):
    traffic = ranks(2).run(_experts, dtype, ddp)[0]
    assert traffic["bytes_sent"] < 0.55 * traffic["bytes_if_exact"]


def _overlap_on_and_off(dtype):
    with layout():
        weights = []
        for overlap in (True, False):
            ddp = OVERLAPPED | {"overlap_param_gather": overlap}
            run = Run({"recipe": msamp.Recipe(rounding="stochastic")}, ddp=ddp, dtype=dtype)
            run.train(range(3))
            weights.append(run.weights())
        assert_same_bits(*weights)


@DTYPES
def test_overlapping_the_gather_gives_the_same_weights(ranks, dtype):
    ranks(2).run(_overlap_on_and_off, dtype)


def _sharded_state(run, loading):
    from megatron.core import parallel_state

    metadata = {
        "distrib_optim_sharding_type": "dp_reshardable",
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }
    state = {"model": run.gpt.sharded_state_dict(metadata=metadata)}
    (inner,) = run.optimizer.chained_optimizers
    read = inner._get_main_param_and_optimizer_states

    def without_step(param):  # megatron-core 0.15 cannot describe the step of a torch Adam.
        return {key: value for key, value in read(param).items() if key != "step"}

    with mock.patch.object(inner, "_get_main_param_and_optimizer_states", without_step):
        optimizer = run.optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)
    return state | {"optimizer": optimizer}


def _tensors(state):
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    return [value for value in nested_values(state) if isinstance(value, ShardedTensor)]


def _save(run):
    """Return a checkpoint. Megatron's writer starts processes, which the pool's ranks cannot."""
    run.finish_gather()
    tensors = _tensors(_sharded_state(run, loading=False))
    places = [
        (each.key, each.global_shape, each.global_offset, each.replica_id) for each in tensors
    ]
    values = [each.data.detach().clone() for each in tensors]
    return places, values, copy.deepcopy(run.optimizer.state_dict())


def _load(run, checkpoint):
    """Load in place, as Megatron's reader does. The model goes last, over any aliased master."""
    places, values, settings = checkpoint
    (optimizer,) = run.optimizer.chained_optimizers
    if not optimizer.optimizer.state:  # Megatron cannot describe a torch Adam that has none.
        optimizer._init_optimizer_states_with_dummy_values()
    tensors = _tensors(_sharded_state(run, loading=True))
    assert places == [(t.key, t.global_shape, t.global_offset, t.replica_id) for t in tensors]
    run.optimizer.load_state_dict(copy.deepcopy(settings))
    for state in optimizer.optimizer.state.values():
        # Megatron loads one tensor, which all would count up.
        state["step"] = state["step"].clone()
    tensors = _tensors(_sharded_state(run, loading=False))
    for tensor, value in reversed(list(zip(tensors, values, strict=True))):
        tensor.data.detach().copy_(value)
    run.gpt.load_state_dict(run.gpt.state_dict())


def _resume(dtype, ddp):
    with layout():
        settings = {"ddp": ddp, "dtype": dtype}
        unbroken, saved = Run({}, **settings), Run({}, **settings)
        unbroken.train(range(2)), _save(unbroken), unbroken.train([2, 3])
        saved.train(range(2))
        checkpoint = _save(saved)
        saved.train([7, 8])
        fresh = Run({}, seed=1, before_optimizer=True, **settings)
        for run in (fresh, saved):
            _load(run, checkpoint)
            run.train([2, 3])
            assert_same_bits(run.weights(), unbroken.weights())
            assert_same_bits(run.masters(), unbroken.masters())


@DTYPES
@pytest.mark.parametrize("ddp", [SHARDED, OVERLAPPED], ids=["plain", "overlap"])
def test_a_resumed_run_equals_an_unbroken_one(ranks, dtype, ddp):
    ranks(2).run(_resume, dtype, ddp)


def _pass_checkpoint(fp8_saves):
    with layout(tp=2):
        settings = {"ddp": SHARDED, "dtype": torch.bfloat16}
        saver = Run({} if fp8_saves else None, **settings)
        loader = Run(None if fp8_saves else {}, seed=1, **settings)
        assert list(saver.model.state_dict()) == list(loader.model.state_dict())
        saver.train([0])
        _load(loader, _save(saver))
        assert_same_bits(loader.weights(), saver.weights())
        assert_same_bits(loader.masters(), saver.masters())
        loader.train([1])
        loader.assert_replicas_identical()


def _load_weights_only():
    with layout():
        pretrained = gpt(seed=5).state_dict()
        stock, fp8 = Run(ddp=SHARDED), Run({}, ddp=SHARDED)
        for run in (stock, fp8):
            run.train([0])
            run.gpt.load_state_dict(copy.deepcopy(pretrained))
            run.train([1])
        assert error(fp8.weights(), stock.weights()) < 0.01
        fp8.assert_replicas_identical()


def test_loading_float32_weights_alone_reaches_the_masters(ranks):
    ranks(2).run(_load_weights_only)


def _different_seeds(dtype):
    with layout():
        run = Run({}, ddp=SHARDED, dtype=dtype, seed=dist.get_rank())
        run.train([0])
        run.assert_replicas_identical()


@DTYPES
def test_replicas_that_start_apart_are_joined_as_in_stock(ranks, dtype):
    ranks(2).run(_different_seeds, dtype)


def _switch_off(dtype):
    with layout():
        run = Run({}, ddp=OVERLAPPED, dtype=dtype)
        run.train(range(2))
        masters = run.masters()
        run.handle.disable()
        assert_same_bits(run.masters(), masters)
        msamp.reset_stats()
        run.train([2])
        run.assert_replicas_identical()
        assert_same_bits(_owned_weights(run)[0], run.masters().to(dtype))
        assert msamp.stats() == {}


@DTYPES
def test_switching_off_in_mid_run_keeps_the_masters(ranks, dtype):
    ranks(2).run(_switch_off, dtype)


@pytest.mark.parametrize("fp8_saves", [True, False])
def test_checkpoints_pass_between_fp8_and_stock(ranks, fp8_saves):
    ranks(4).run(_pass_checkpoint, fp8_saves)
