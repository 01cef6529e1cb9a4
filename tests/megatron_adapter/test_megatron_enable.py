"""What `enable_fp8` converts, what it leaves exact, and what it refuses."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import ONE_ROUNDING, assert_same_bits, error, normal, of_each_rank
from megatron_runs import BATCH, HIDDEN, SEQUENCE, SHARDED, VOCABULARY, Run, batch, gpt, layout

import msamp
from msamp_megatron import enable_fp8, testing
from msamp_megatron._tensor_parallel import TransformerEngineGroup


def _logits_and_loss():
    with layout(tp=2):
        model = gpt(sequence_parallel=True)
        enable_fp8(model)
        tokens, positions, labels = batch()
        own = model(tokens, positions, None).detach()
        shares = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(shares, own)
        logits = model(tokens, positions, None, runtime_gather_output=True)
        assert_same_bits(logits.detach(), torch.cat(shares, dim=-1))
        exact = msamp.stats()["megatron_tensor_parallel"]["exact"]
        assert exact == {"logits": BATCH * SEQUENCE * VOCABULARY // 2}
        expected = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
        assert error(model(tokens, positions, None, labels=labels), expected) < 1e-6


def test_logits_and_the_cross_entropy_stay_exact(ranks):
    ranks(2).run(_logits_and_loss)


def _all_traffic(sequence_parallel):
    with layout(tp=2):
        model = gpt(sequence_parallel=sequence_parallel)
        enable_fp8(model)
        model(*batch()[:2], None).sum().backward()
        return msamp.stats()["megatron_tensor_parallel"]


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_every_collective_of_the_layers_goes_as_fp8(ranks, sequence_parallel):
    columns, rows = 5, 4
    # In halves of an activation. An all-reduce sends two, a gather or a reduce-scatter one.
    embedding, column = (3, 3) if sequence_parallel else (2, 2)
    halves = embedding + columns * column + rows * 2
    for traffic in ranks(2).run(_all_traffic, sequence_parallel):
        assert traffic["bytes_if_exact"] == halves * 4 * BATCH * SEQUENCE * HIDDEN // 2
        assert traffic["exact"] == {}


def _switch_off():
    with layout(tp=2):
        stock, run = Run(sequence_parallel=True), Run({}, sequence_parallel=True)
        run.backward()
        with pytest.raises(ValueError, match="already on"):
            enable_fp8(run.gpt)
        run.handle.disable()
        run.handle.disable()
        msamp.reset_stats()
        assert run.train(range(2)) == stock.train(range(2))
        assert_same_bits(run.weights(), stock.weights())
        assert msamp.stats() == {}
        run.enable({})
        run.backward()
        assert msamp.stats()


def test_switching_off_gives_the_stock_run(ranks):
    ranks(2).run(_switch_off)


def _chunks():
    with layout():
        runs = [Run(ddp=SHARDED), Run(ddp=SHARDED)]
        handle = enable_fp8([run.model for run in runs])
        calls = []
        for run in runs * 2:
            run.backward()
            calls.append(msamp.stats()["megatron_gradients"]["calls"])
            if len(calls) == len(runs):
                handle.disable()
        return calls


def test_one_handle_serves_a_list_of_chunks(ranks):
    first, *later = ranks(2).run(_chunks)[0]
    assert later == [2 * first] * 3


def _warnings_and_errors():
    with layout(tp=2):
        model = gpt()
        model.config.tp_comm_overlap = True
        with pytest.warns(UserWarning, match="tp_comm_overlap"):
            enable_fp8(model)
        model = gpt()
        model.config.moe_shared_expert_overlap = True
        with pytest.warns(UserWarning, match="moe_shared_expert_overlap"):
            enable_fp8(model)
        with pytest.warns(UserWarning, match="nothing to convert"):
            enable_fp8(torch.nn.Linear(2, 2))
    with layout():
        run = Run(ddp=SHARDED)
        with pytest.warns(UserWarning, match="enable_fp8") as caught:
            enable_fp8(run.gpt)
        assert "a GPTModel is not Megatron's DistributedDataParallel" in str(caught[0].message)
        with (
            mock.patch.object(
                run.model.bucket_groups[0], "num_optimizer_shards", None, create=True
            ),
            pytest.raises(ValueError, match="layer-wise"),
        ):
            enable_fp8(run.model)
        run.model.ddp_config.reduce_scatter_with_fp32_accumulation = True
        with pytest.raises(ValueError, match="reduce_scatter_with_fp32_accumulation"):
            enable_fp8(run.model)
        run.model.ddp_config.reduce_scatter_with_fp32_accumulation = False
        with warnings.catch_warnings(action="error"):
            enable_fp8(run.model).disable()
        del run.model.buffers[0].param_index_map
        with pytest.raises(RuntimeError, match=r"param_index_map.*tested with 0\.15"):
            enable_fp8(run.model)


def test_what_would_bypass_fp8_is_named(ranks):
    ranks(2).run(_warnings_and_errors)


def _scales_and_activations():
    group = TransformerEngineGroup(dist.group.WORLD)
    inputs = [of_each_rank(4096, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    scales, activations = (normal(2 * 4096, dtype=each[0].dtype) for each in inputs)
    with dist._coalescing_manager(group, torch.device("cpu"), async_ops=True) as manager:
        for output, each in zip((scales, activations), inputs, strict=True):
            dist.all_gather_into_tensor(output, each[dist.get_rank()], group=group)
    manager.wait()
    assert_same_bits(scales, torch.cat(inputs[0]))
    assert 0.01 < error(activations, torch.cat(inputs[1])) < ONE_ROUNDING


def test_the_group_for_transformer_engine_gathers_scales_exactly(ranks):
    ranks(2).run(_scales_and_activations)


def _one_side(setting):
    with layout(tp=2):
        Run({setting: False}).backward()
        return set(msamp.stats())


def test_each_kind_of_parallelism_can_be_left_exact(ranks):
    assert ranks(4).run(_one_side, "data_parallel")[0] == {"megatron_tensor_parallel"}
    assert ranks(4).run(_one_side, "tensor_parallel")[0] == {"megatron_gradients"}


def test_bad_arguments_are_named():
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"list of modules, but got \['Linear', 'str'\]"):
        enable_fp8([layer, "model"])
    with pytest.raises(TypeError, match=r"but got \[\]"):
        enable_fp8([])
    with pytest.raises(TypeError, match="Recipe, but got 'e4m3'"):
        enable_fp8(layer, "e4m3")
    with pytest.raises(ValueError, match="both are off"):
        enable_fp8(layer, tensor_parallel=False, data_parallel=False)


def test_cpu_mode_leaves_nothing_behind():
    before = torch.zeros, torch.cuda.current_device, torch.Tensor.type, torch.Tensor.cuda
    with testing.cpu_mode():
        assert torch.zeros(1, device="cuda").type() == "torch.cuda.FloatTensor"
    assert before == (torch.zeros, torch.cuda.current_device, torch.Tensor.type, torch.Tensor.cuda)
