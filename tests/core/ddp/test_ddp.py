"""The DDP hook, against exact gradients."""

import io
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checks import TWO_ROUNDINGS, assert_replicated, assert_same_bits, error, normal
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp import Recipe
from msamp.ddp import FP8HookState, fp8_compress_hook

FIXTURES = Path(__file__).parents[2] / "fixtures"
LAYOUTS = [(0, 0), (0, 0, 0), (0, 0, 0, 0), (0, 0, 1, 1)]
each_layout = pytest.mark.parametrize("nodes", LAYOUTS, ids=["2", "3", "4", "2x2"])


def wrapped(state, dtype=torch.float32, **options):
    """Sizes that are no multiple of a block, and buckets that DDP regroups after the first step."""
    torch.manual_seed(0)
    layers = [nn.Linear(50, 131), nn.Tanh(), nn.Linear(131, 97), nn.Tanh(), nn.Linear(97, 50)]
    model = DistributedDataParallel(nn.Sequential(*layers).to(dtype), bucket_cap_mb=0.02, **options)
    if state is not None:
        model.register_comm_hook(state, fp8_compress_hook)
    return model


def gradient(model, step=0, factor=1.0):
    model.zero_grad()
    dtype = next(model.parameters()).dtype
    x = normal(16, 50, seed=100 * step + dist.get_rank(), dtype=dtype)
    ((model(x) - x).square().mean() * factor).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def _against_exact(dtype, options):
    exact, fp8 = wrapped(None, dtype, **options), wrapped(FP8HookState(), dtype, **options)
    for step in range(3):
        got = gradient(fp8, step)
        assert 0.01 < error(got, gradient(exact, step)) < TWO_ROUNDINGS
        assert_replicated(got)
    return msamp.stats()["ddp"]


@each_layout
def test_gradients_track_the_exact_ones_at_a_quarter_of_the_bytes(ranks, nodes):
    traffic = ranks(nodes=nodes).run(_against_exact, torch.float32, {})[0]
    assert traffic["exact"] == {"below min_numel": 3 * (131 + 97 + 50)}
    assert (
        traffic["bytes_sent"] < (0.28 if len(set(nodes)) == 1 else 0.52) * traffic["bytes_if_exact"]
    )


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"gradient_as_bucket_view": True}),
        (torch.float32, {"find_unused_parameters": True}),
        (torch.float32, {"static_graph": True}),
    ],
)
def test_ddps_options_work(ranks, dtype, options):
    ranks(2).run(_against_exact, dtype, options)


def _overlapped():
    events = []

    def hook(state, bucket):
        future = fp8_compress_hook(state, bucket)
        events.append(future.done())
        return future

    model = wrapped(None)
    model.register_comm_hook(FP8HookState(), hook)
    gradient(model)
    events.clear()
    # Rank 1 starts its backward only once rank 0 has reached its first layer.
    side = dist.new_group()
    loss = model(torch.ones(1, 50)).sum()
    if dist.get_rank() == 0:
        model.module[0].weight.register_hook(lambda _: events.append("last") or dist.barrier(side))
    else:
        dist.barrier(side)
    loss.backward()
    return events


def test_backward_goes_on_while_a_bucket_is_exchanged(ranks):
    events = ranks(2).run(_overlapped)[0]
    assert events[0] is False
    assert "last" in events[1:]


def _mean_error(error_feedback, recipe):
    model = wrapped(FP8HookState(None, recipe, error_feedback))
    mean = torch.stack([gradient(model) for _ in range(30)]).mean(dim=0)
    assert_replicated(mean)
    return error(mean, gradient(wrapped(None)))


@each_layout
@pytest.mark.parametrize("recipe", [Recipe(), Recipe(block_size=None)], ids=["blocks", "one scale"])
def test_error_feedback_cancels_both_roundings_across_the_bucket_rebuild(ranks, nodes, recipe):
    run = ranks(nodes=nodes).run
    assert run(_mean_error, True, recipe)[0] < run(_mean_error, False, recipe)[0] / 10


def _first_bucket_skipped():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = (
                nn.Parameter(torch.ones(1 << 19)),
                nn.Parameter(torch.ones(1 << 19)),
            )

        def forward(self, x):
            return (self.used * x).sum()

    options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    model = DistributedDataParallel(Model(), bucket_cap_mb=1, **options)
    model.register_comm_hook(FP8HookState(error_feedback=True), fp8_compress_hook)
    x, gradients = normal(1 << 19), []
    for _ in range(8):
        model.zero_grad()
        model(x).backward()
        gradients.append(model.module.used.grad.clone())
    assert error(torch.stack(gradients).mean(dim=0), x) < error(gradients[0], x) / 4


def test_error_feedback_works_when_ddp_skips_its_first_bucket(ranks):
    ranks(2).run(_first_bucket_skipped)


def _skipped_step():
    exact, skipping = wrapped(None), wrapped(FP8HookState(error_feedback=True))
    for step in range(4):
        if step == 2:
            # One parameter overflows on one rank, and all the others are huge but finite.
            spoil = skipping.module[0].bias.register_hook(lambda grad: grad / dist.get_rank())
            assert not gradient(skipping, factor=1e30).isfinite().all()
            spoil.remove()
        # One step's error has two roundings of its own, and two that are paid back.
        assert error(gradient(skipping, step), gradient(exact, step)) < 2**0.5 * 0.04


@each_layout
def test_nothing_of_a_skipped_step_reaches_the_next(ranks, nodes):
    ranks(nodes=nodes).run(_skipped_step)


def _resume(recipe, error_feedback, whole):
    state = FP8HookState(None, recipe, error_feedback)
    unbroken = wrapped(state)
    for step in range(3):
        gradient(unbroken, step)
    if whole:
        restored = saved(state)
    else:
        restored = FP8HookState(None, recipe, error_feedback)
        restored.load_state_dict(saved(state.state_dict()))
    resumed = wrapped(restored)
    for step in range(3, 6):
        assert_same_bits(gradient(resumed, step), gradient(unbroken, step))


@each_layout
@pytest.mark.parametrize(
    ("rounding", "error_feedback", "whole"),
    [("nearest", False, False), ("nearest", True, False), ("stochastic", True, True)],
)
def test_a_resumed_run_equals_an_unbroken_one(ranks, nodes, rounding, error_feedback, whole):
    ranks(nodes=nodes).run(_resume, Recipe(rounding=rounding), error_feedback, whole)


def _wrong_state():
    state = FP8HookState(error_feedback=True)
    gradient(wrapped(state))
    with pytest.raises(ValueError, match="error_feedback=True"):
        FP8HookState().load_state_dict(state.state_dict())
    with pytest.raises(ValueError, match="format 1 or 2, but got 3"):
        state.load_state_dict(state.state_dict() | {"version": 3})
    dist.all_gather_object(states := [None, None], state)
    fresh = wrapped(FP8HookState(error_feedback=True))
    assert_same_bits(gradient(wrapped(states[1 - dist.get_rank()])), gradient(fresh))


def test_a_wrong_state_is_refused_and_another_ranks_residuals_start_at_zero(ranks):
    ranks(2).run(_wrong_state)


def _stored_state():
    state = FP8HookState(recipe=Recipe(min_numel=0), error_feedback=True)
    state.load_state_dict(
        torch.load(FIXTURES / "ddp_hook_v1.pt", weights_only=True)[dist.get_rank()]
    )
    model = DistributedDataParallel(nn.Linear(4, 1, bias=False))
    model.register_comm_hook(state, fp8_compress_hook)
    model(torch.zeros(1, 4)).sum().backward()
    return model.module.weight.grad.flatten()


def test_format_1_still_loads(ranks):
    torch.testing.assert_close(ranks(2).run(_stored_state)[0], torch.tensor([1.0, 2.0, 4.0, 7.0]))


def _odd_parameters():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.z = nn.Parameter(torch.ones(3000, dtype=torch.complex64))
            self.table = nn.Embedding(10, 4, sparse=True)

        def forward(self, factor):
            return (self.z.real.sum() + self.table(torch.tensor([1])).sum()) * factor

    ddp = DistributedDataParallel(Model())
    ddp.register_comm_hook(FP8HookState(), fp8_compress_hook)
    ddp(dist.get_rank() + 1.0).backward()
    torch.testing.assert_close(ddp.module.z.grad, torch.full_like(ddp.module.z, 1.5))
    assert ddp.module.table.weight.grad.to_dense()[1].tolist() == [1.5] * 4
    return msamp.stats()["ddp"]["exact"]


def test_sparse_and_complex_gradients_are_averaged(ranks):
    assert ranks(2).run(_odd_parameters)[0]["sparse gradient"] == 4


def _uneven_inputs():
    model = wrapped(FP8HookState(error_feedback=True))
    with model.join():
        for step in range(2 + 2 * dist.get_rank()):
            assert gradient(model, step).isfinite().all()
    with model.no_sync():
        before = msamp.stats()
        gradient(model)
        assert msamp.stats() == before


def test_join_and_no_sync_work(ranks):
    ranks(2).run(_uneven_inputs)
