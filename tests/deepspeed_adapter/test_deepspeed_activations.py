"""Real expert layers and pipelines, with rounded activations."""

import deepspeed_runs as runs
import pytest
import torch
import torch.distributed as dist
from activation_checks import (
    assert_exact_inside_nvlink,
    assert_half_the_bytes_on_the_link,
    assert_mostly_compressed,
    assert_tracks_stock,
)
from checks import error, normal
from torch import nn

import msamp


def _meets_the_bounds(name, options):
    runs.deepspeed()
    import deepspeed_workloads as workloads

    assert_tracks_stock(getattr(workloads, name)(**options), f"deepspeed_{name}", steps=8)
    assert_mostly_compressed(getattr(workloads, name)(**options), f"deepspeed_{name}")


@pytest.mark.parametrize(
    ("size", "name", "options"),
    [
        (2, "experts", {}),
        (2, "pipeline", {}),
        pytest.param(4, "experts", {}, marks=pytest.mark.soak),
        (4, "experts", {"stage": 0}),
    ],
    ids=str,
)
def test_training_tracks_stock_with_most_bytes_compressed(ranks, size, name, options):
    ranks(size).run(_meets_the_bounds, name, options)


def _inside_nvlink():
    runs.deepspeed()
    import deepspeed_workloads as workloads

    assert_exact_inside_nvlink(workloads.pipeline(), "deepspeed_pipeline")


def test_stages_that_nvlink_joins_exchange_exact_values(ranks):
    ranks(2).run(_inside_nvlink)


def test_the_link_carries_half_the_bytes():
    assert_half_the_bytes_on_the_link("deepspeed", 2)


class _First(nn.Linear):
    def forward(self, x):
        mask = torch.full((64, 64), -1e4).triu(1) - torch.arange(64) / 4
        mask.requires_grad_()  # DeepSpeed demands that.
        return mask, torch.arange(4096).view(64, 64), super().forward(x)


class _Last(nn.Linear):
    def forward(self, inputs):
        self.seen = [each.detach().clone() for each in inputs]
        return super().forward(inputs[-1] + inputs[0].exp())


def _with_a_mask():
    def seen(level, **section):
        def model():
            layers = [_First(64, 64), _Last(64, 64)]
            options = {"loss_fn": nn.MSELoss(), "partition_method": "uniform"}
            return runs.deepspeed().PipelineModule(layers, 2, **options)

        section = {"pipeline_parallel": True, "gemm": False} | section
        engine = runs.build(runs.config(0, level, "fp32", section=section), model)
        engine.train_batch(iter([(normal(64, 64), normal(64, 64))]))
        return getattr(engine.module.forward_funcs[0], "seen", None)

    stock, ours = seen(None), seen("O1")
    if dist.get_rank():
        assert torch.equal(ours[0], stock[0])
        assert torch.equal(ours[1], stock[1])
        assert error(ours[2], stock[2]) > 0.01
    else:
        assert msamp.stats()["deepspeed_pipeline"]["exact"]["no activation"] == 4096
    with pytest.raises(ValueError, match="same recipe"):
        seen("O1", format="int8" if dist.get_rank() else "e4m3")
    with pytest.raises(ValueError, match=r'DeepEP.*"expert_parallel" to false'):
        runs.build(
            runs.config(0, "O1", section={"expert_parallel": True})
            | {"expert_parallel": {"comm_backend": "deepep"}}
        )


def test_masks_stay_exact_and_stages_need_one_recipe(ranks):
    ranks(2).run(_with_a_mask)
    ranks(2, fresh=True)


def _with_tensor_parallel_stages():
    from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

    def model():
        topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=1)
        layers = [nn.Linear(64, 64), nn.Linear(64, 64)]
        return runs.deepspeed().PipelineModule(layers, topology=topology, loss_fn=nn.MSELoss())

    with pytest.warns(UserWarning, match="pipe_partitioned"):
        runs.build(runs.config(0, "O1", "fp32", section={"pipeline_parallel": True}), model)


def test_flat_slices_between_stages_bring_a_warning(ranks):
    ranks(4).run(_with_tensor_parallel_stages)
    ranks(4, fresh=True)
