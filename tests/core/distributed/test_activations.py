"""DTensor tensor parallelism and torch's pipelines, with rounded activations."""

import contextlib
import datetime

import pytest
import torch
import torch.distributed as dist
import torch_workloads as workloads
from activation_checks import (
    INT8,
    assert_exact_inside_nvlink,
    assert_half_the_bytes_on_the_link,
    assert_mostly_compressed,
    assert_tracks_stock,
)
from checks import assert_same_bits, error, normal
from torch import nn
from torch.distributed import pipelining
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel
from torch.utils.checkpoint import checkpoint
from workload_parts import VOCABULARY, flat, layers

import msamp
from msamp.distributed._neighbours import activations_among

CPU = torch.device("cpu")


def _meets_the_bounds(name, options):
    assert_tracks_stock(getattr(workloads, name)(**options), name, steps=8)
    assert_mostly_compressed(getattr(workloads, name)(**options), name)
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ("size", "name", "options"),
    [
        (2, "tensor_parallel", {}),
        (2, "tensor_parallel", {"sequence_parallel": True}),
        pytest.param(
            2,
            "tensor_parallel",
            {"sequence_parallel": True, "compiler": "aot_eager"},
            marks=pytest.mark.soak,
        ),
        (2, "pipeline", {"schedule": "ScheduleGPipe"}),
        (2, "pipeline", {"schedule": "ScheduleInterleaved1F1B", "stages_a_rank": 2}),
        (3, "pipeline", {"schedule": "Schedule1F1B"}),
        (4, "tensor_parallel", {"sequence_parallel": True}),
    ],
    ids=str,
)
def test_training_tracks_stock_with_most_bytes_compressed(ranks, size, name, options):
    ranks(size).run(_meets_the_bounds, name, options)


def test_the_link_carries_half_the_bytes():
    assert_half_the_bytes_on_the_link("torch", 3)


def _what_stays_exact():
    mesh = dist.init_device_mesh("cpu", (2,))
    whole = nn.Sequential(*layers())
    stock, model = (
        workloads.parallelized(nn.Sequential(*layers()), mesh, recipe, sequence_parallel=True)
        for recipe in (None, msamp.Recipe(rounding="stochastic"))
    )
    for name, parameter in model.state_dict().items():
        assert_same_bits(parameter.full_tensor(), whole.state_dict()[name])
    tokens = torch.randint(VOCABULARY, (2, 8))
    with msamp.exact(model):
        assert_same_bits(model(tokens).full_tensor(), stock(tokens).full_tensor())
    logits, changed = model(tokens).full_tensor(), tokens.clone()
    changed[:, 3] = (changed[:, 3] + 1) % VOCABULARY
    same = (model(changed).full_tensor() == logits).all(dim=-1)
    assert same.tolist() == [[place != 3 for place in range(8)]] * 2
    gradients = []
    for call in (model, lambda tokens: checkpoint(model, tokens, use_reentrant=False)):
        model.zero_grad()
        call(tokens).to_local().square().sum().backward()
        gradients.append(flat(p.grad for p in model.parameters()))
    assert_same_bits(*gradients)


def test_weights_stay_exact_tokens_apart_and_recomputation_the_same(ranks):
    ranks(2).run(_what_stays_exact)


def _uneven_sequence():
    styles, mesh = msamp.distributed.tensor_parallel, dist.init_device_mesh("cpu", (3,))
    found = []
    for sharded in (False, True):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(96, 96), nn.Linear(96, 96)), normal(2, 4, 96)
        if sharded:
            always = msamp.Recipe("int8", min_numel=0)
            last = {"output_layouts": Shard(1), "use_local_output": False}
            plan = {
                "0": styles.ColwiseParallel(input_layouts=Shard(1), recipe=always),
                "1": styles.RowwiseParallel(**last, recipe=always),
            }
            parallel.parallelize_module(model, mesh, plan)
            x = distribute_tensor(x, mesh, [Shard(1)])
        output = model(x.requires_grad_())
        output = output.redistribute(placements=[Replicate()]).to_local() if sharded else output
        output.square().sum().backward()
        found.append((output, x.grad.full_tensor() if sharded else x.grad))
    for ours, expected in zip(*reversed(found), strict=True):
        assert 0.001 < error(ours, expected) < 0.02


def test_a_sequence_need_not_divide_among_the_ranks(ranks):
    ranks(3).run(_uneven_sequence)


class _First(nn.Linear):
    def forward(self, x):
        mask, hidden = torch.full((64, 64), -torch.inf).triu(1), super().forward(x)
        return mask, torch.arange(4096).view(64, 64), normal(64, 64), hidden


class _Last(nn.Linear):
    def forward(self, *inputs):
        self.seen = [each.detach().clone() for each in inputs]
        return super().forward(inputs[-1])


def _stage(group=None, layers=(_First, _Last)):
    torch.manual_seed(0)
    module = layers[dist.get_rank()](64, 64)
    return pipelining.PipelineStage(module, dist.get_rank(), 2, CPU, group=group)


def _step(stage, trains=True):
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    step = schedule.step if trains else torch.no_grad()(schedule.eval)
    step(target=normal(128, 64)) if stage.is_last else step(normal(128, 64))


def _only_activations():
    _step(stock := _stage())
    handle = msamp.enable(stage := _stage())
    msamp.enable(second := _stage(), INT8)
    _step(second)
    _step(stage, trains=False)
    if stage.is_last:  # Without gradients, the constant and the activation look alike.
        assert torch.equal(stage.submod.seen[2], stock.submod.seen[2])
    for state in ("on", "exact", "off"):
        if state == "off":
            handle.disable()
        with msamp.exact(stage) if state == "exact" else contextlib.nullcontext():
            _step(stage)
        if stage.is_last:
            *others, activation = zip(stage.submod.seen, stock.submod.seen, strict=True)
            assert all(torch.equal(*pair) for pair in others)
            assert (error(*activation) > 0.01) if state == "on" else torch.equal(*activation)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its own stages cannot pass these on")
def test_masks_integers_and_constants_stay_exact(ranks):
    ranks(2).run(_only_activations)


def test_activations_are_told_from_what_travels_beside_them():
    hidden = nn.Linear(256, 256)(normal(2, 64, 256))
    outlying = hidden.clone()
    outlying[0, 0, 0] = -2000  # As in the first token of a trained language model.
    causal, slopes = torch.full((64, 256), -1e4).triu(1), -torch.arange(256.0).expand(2, 64, -1)
    learned = hidden.sum() * 0
    beside = {
        "a mask with a learned bias": causal + slopes + learned,
        "a bias for each head": normal(2, 8, 64, 64) + learned,
        "a constant that only claims a gradient": slopes.clone(),
        "losses for each token": hidden.square().mean(-1),
        "a mask for padding": torch.ones(2, 64, 256).requires_grad_(),
    }
    for name, other in beside.items():
        assert activations_among([other.requires_grad_(), outlying]) == [False, True], name
    assert activations_among([hidden, hidden * 2]) == [True, True]
    assert activations_among([hidden.detach()]) == [True]
    assert activations_among([causal]) == [False]


def _graphs_for_growing_lengths():
    mesh, graphs = dist.init_device_mesh("cpu", (2,)), []
    styles, layout = msamp.distributed.tensor_parallel, Shard(1)
    plan = {
        "0": styles.ColwiseParallel(input_layouts=layout),
        "1": styles.RowwiseParallel(output_layouts=layout),
    }
    model = parallel.parallelize_module(
        nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), mesh, plan
    )

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=counting, fullgraph=True)
    for length in (4, 6, 8):
        x = normal(2, length, 64).requires_grad_()
        assert_same_bits(compiled(x), model(x))
    torch._dynamo.reset()
    return len(graphs)


def test_a_compiled_graph_serves_every_sequence_length(ranks):
    assert ranks(2).run(_graphs_for_growing_lengths) == [2, 2]


def _unlike_stages():
    plain = nn.Linear, nn.Linear
    stage = _stage(dist.new_group(), plain)
    msamp.enable(stage, INT8 if dist.get_rank() else msamp.Recipe())
    with pytest.raises(ValueError, match=r"same recipe.*stage 0 has e4m3"):
        _step(stage)
    dist.barrier()
    stage = _stage(dist.new_group(timeout=datetime.timedelta(seconds=3)), plain)
    if dist.get_rank() == 0:
        msamp.enable(stage)
    with pytest.raises(RuntimeError, match="has not confirmed" if stage.is_first else "."):
        _step(stage)
    dist.barrier()


def test_a_neighbour_with_another_recipe_or_none_is_an_error(ranks):
    ranks(2).run(_unlike_stages)
    ranks(2, fresh=True)


def _inside_nvlink():
    assert_exact_inside_nvlink(workloads.pipeline(), "pipeline")


@pytest.mark.parametrize("size", [2, 3])
def test_stages_that_nvlink_joins_exchange_exact_values(ranks, size):
    ranks(size).run(_inside_nvlink)
