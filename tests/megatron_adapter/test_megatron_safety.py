"""With no option set: what is evaluated and saved is exact, and no token changes another."""

import warnings
from unittest import mock

import magnitudes
import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, error, normal
from megatron_runs import (
    OVERLAPPED,
    SHARDED,
    DistributedDataParallel,
    DistributedDataParallelConfig,
    Run,
    batch,
    get_forward_backward_func,
    gpt,
    layout,
    msamp_megatron,
)

from msamp._policy import meeting as _meeting


def _columns():
    def start(model):
        ddp = DistributedDataParallel(gpt().config, DistributedDataParallelConfig(), model)
        msamp_megatron.enable_fp8(ddp)
        weight = model.layer.weight
        optimizer = torch.optim.AdamW([weight], **magnitudes.ADAM)

        def step(gradient):
            ddp.zero_grad_buffer()
            ddp(gradient).backward()
            ddp.finish_grad_sync()
            weight.grad = weight.main_grad
            optimizer.step()
            weight.grad = None

        return step, model.values

    with layout():
        magnitudes.assert_all_columns_move(start)


def test_no_column_freezes_beside_a_larger_one(ranks):
    ranks(2).run(_columns)


def _losses(model):
    def forward(batches, model):
        tokens, positions, labels = next(batches)
        return model(tokens, positions, None, labels=labels), lambda x: (x.mean(), x.detach())

    with torch.no_grad():
        found = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter([batch(7)]),
            model=[model],
            num_microbatches=1,
            seq_length=32,
            micro_batch_size=2,
            forward_only=True,
        )
    return found[0] if found else None


def _activations(sizes, settings):
    with layout(**sizes):
        stock, ours = gpt(**settings), gpt(**settings)
        msamp_megatron.enable_fp8(
            ours, data_parallel=False, pipeline_parallel=True, expert_parallel=True
        )
        for trains in (True, False, True, False):
            expected, got = (_losses(model.train(trains)) for model in (stock, ours))
            assert got is None or (got.isfinite().all() and torch.equal(got, expected) != trains)


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [({"tp": 2}, {}), ({"tp": 2}, {"sequence_parallel": True}), ({"pp": 2}, {})],
    ids=str,
)
def test_activations_are_exact_in_eval_mode_alone(ranks, sizes, settings):
    ranks(2).run(_activations, sizes, settings)


def _frozen_stage():
    with layout(pp=2):
        stock, ours = gpt(), gpt()
        msamp_megatron.enable_fp8(ours, data_parallel=False, pipeline_parallel=True)
        expected, got = (_losses(model.train(dist.get_rank() == 1)) for model in (stock, ours))
        assert got is None or 0 < error(got, expected) < 0.01


def test_one_stage_may_be_in_eval_mode_alone(ranks):
    ranks(2).run(_frozen_stage)


def _exact_weights(dtype, ddp, experts, how):
    with layout():
        stock, ours = (Run(fp8, ddp, experts=experts, dtype=dtype) for fp8 in (None, {}))
        for step in range(3):
            ours.backward(step), stock.backward(step)
            for buffers in ("buffers", "expert_parallel_buffers"):
                for to, given in zip(
                    *(getattr(r.model, buffers) for r in (stock, ours)), strict=True
                ):
                    to.grad_data.copy_(given.grad_data)
            ours.optimizer.step(), stock.optimizer.step()
            if step == 0:
                assert not torch.equal(ours.weights(), stock.weights())
                continue
            if how == "evaluate":
                assert_same_bits(_losses(ours.model.eval()), _losses(stock.model.eval()))
                ours.model.train(), stock.model.train()
            else:
                ours.finish_gather()
                getattr(ours.gpt, how)()
            assert_same_bits(ours.weights(), stock.weights())


@pytest.mark.parametrize("how", ["evaluate", "state_dict", "sharded_state_dict"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("ddp", "experts"), [(SHARDED, False), (OVERLAPPED, False), (SHARDED, True)]
)
def test_weights_are_the_masters_when_saved_or_evaluated(ranks, dtype, ddp, experts, how):
    ranks(2).run(_exact_weights, dtype, ddp, experts, how)


def _alone_and_edited():
    with layout():
        run = Run({}, SHARDED, dtype=torch.bfloat16)
        run.train(range(2))
        if dist.get_rank() == 0:
            with mock.patch.object(_meeting, "PATIENCE", 0.2), pytest.warns(match="dict alone"):
                run.model.state_dict()
        run.train([2])
        for parameter in run.gpt.parameters():
            parameter.data.fill_(0.5)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "msamp")
            run.model.state_dict()
        assert (run.weights() == 0.5).all()


def test_saving_alone_does_not_hang_and_edited_weights_are_kept(ranks):
    ranks(2).run(_alone_and_edited)


def _causal():
    from megatron.core.tensor_parallel import RowParallelLinear

    with layout(tp=2):
        options = {"bias": False, "input_is_parallel": True, "skip_bias_add": True}
        layer = RowParallelLinear(
            128, 2880, config=gpt().config, init_method=torch.nn.init.normal_, **options
        )
        msamp_megatron.enable_fp8(layer)
        x = normal(8, 1, 64, seed=dist.get_rank())
        later = torch.cat([x[:5], 30 * x[5:]])
        for function in (
            lambda x: layer(x)[0],
            lambda x: msamp_megatron.gather_from_sequence_parallel_region(x.repeat(1, 1, 45)),
        ):
            assert_same_bits(function(x)[:5], function(later)[:5])


def test_a_later_token_changes_no_earlier_one(ranks):
    ranks(2).run(_causal)
