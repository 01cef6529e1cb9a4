"""Copies of a weight that stock DeepSpeed keeps equal stay equal."""

import types
from unittest import mock

import deepspeed_runs as runs
import pytest
import torch
import torch.distributed as dist
from checks import assert_replicated, error, normal
from deepspeed_runs import build, config, train
from torch import nn

import msamp
from msamp.distributed import mappings
from msamp_deepspeed import _reducer


class _TensorParallel(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group, self.norm = group, nn.LayerNorm(96)
        torch.manual_seed(group.rank())
        self.up, self.down = nn.Linear(96, 200, bias=False), nn.Linear(200, 96, bias=False)
        self.up.weight.model_parallel = self.down.weight.model_parallel = True

    def forward(self, x):
        hidden = self.up(mappings.copy_to_model_parallel_region(self.norm(x), self.group)).tanh()
        output = mappings.reduce_from_model_parallel_region(self.down(hidden), self.group)
        return (output - x.roll(1, 1)).square().mean()


def _tensor_parallel(stage, level):
    module, rank = runs.deepspeed(), dist.get_rank()
    tp = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
    dp = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
    mpu = types.SimpleNamespace()
    for name, group in (("model", tp), ("data", dp)):
        setattr(mpu, f"get_{name}_parallel_group", lambda group=group: group)
        setattr(mpu, f"get_{name}_parallel_rank", group.rank)
        setattr(mpu, f"get_{name}_parallel_world_size", group.size)
    zero = {"reduce_bucket_size": 500_000}
    settings = config(stage, level, "fp32", zero, {"min_numel": 0})
    model = _TensorParallel(tp)
    engine, *_ = module.initialize(model=model, mpu=mpu, config=settings)
    for step in range(10):
        engine.backward(engine(normal(32, 96, seed=2 * step + dp.rank()).to(engine.device)))
        engine.step()
    assert runs.share_sent("gradients") < 0.3
    assert_replicated(torch.cat([model.norm.weight, model.norm.bias]), tp)
    for group in (tp, dp):
        dist.destroy_process_group(group)


@pytest.mark.parametrize(("stage", "level"), [(1, "O1"), (2, "O1"), (2, "O3")])
def test_a_norm_stays_the_same_across_tensor_parallel_ranks(ranks, stage, level):
    ranks(4).run(_tensor_parallel, stage, level)


def _small_gradients(stage):
    stock, ours = (runs.first_gradients(build(config(stage, level))) for level in (None, "O1"))
    for name in ("norm.weight", "norm.bias", "up.bias"):
        assert error(ours[name], stock[name]) < 0.004  # The rounding of bfloat16.


@pytest.mark.parametrize("stage", [1, 2])
def test_a_small_gradient_is_exact_though_it_shares_a_bucket(ranks, stage):
    ranks(2).run(_small_gradients, stage)


def _max_norm():
    def model():
        built = runs.Model()
        built.embed.max_norm = 0.5
        built.head.weight = nn.Parameter(built.embed.weight.detach().clone())
        return built

    engine = build(config(2, "O3", "fp32"), model)
    train(engine, 3)
    runs.assert_replicas_agree(engine)
    return msamp.stats()["deepspeed_weights"]["exact"].get("embedding", 0)


def test_an_embedding_that_rescales_its_own_rows_is_gathered_exactly(ranks):
    assert sum(ranks(2).run(_max_norm)) == 3 * 101 * runs.WIDTH


def _one_owner():
    owned = [[] for _ in range(dist.get_world_size())]
    owned[1] = [(gradient := torch.full((4096,), 1.0 + dist.get_rank()), None)]
    reducer, results = _reducer.GradientReducer(nn.Module(), msamp.Recipe(), {}), []
    for most_uneven in (8, 2):  # Three ranks stand for more than eight.
        with mock.patch.object(msamp.distributed.sharded, "_MOST_UNEVEN", most_uneven):
            reducer.reduce_to_owners(owned, dist.group.WORLD, 3).wait()
        results.append(round(gradient.mean().item(), 4))
        gradient.fill_(1.0 + dist.get_rank())
    return results


def test_a_bucket_with_one_owner_among_many_ranks_is_all_reduced(ranks):
    assert ranks(3).run(_one_owner) == [[1, 2], [2, 2], [3, 2]]
