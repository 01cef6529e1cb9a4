"""A model in each of torch's wrappers, and the kinds of traffic that it rounds there."""

import fsdp_runs as runs
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import msamp

WRAPPERS = ["ddp", "fsdp1", "fsdp2"]
each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def wrapped(model, wrapper, **options):
    if wrapper == "ddp":
        return DistributedDataParallel(model, **options)
    if wrapper == "hsdp":
        options["mesh"] = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard"))
    return runs.shard(model, 1 if wrapper == "fsdp1" else 2, None, **options)


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def evaluate(model):
    with torch.no_grad():
        return model(runs.batch(7))


def rounded_kinds():
    return {
        kind for kind, sent in msamp.stats().items() if sent["bytes_sent"] < sent["bytes_if_exact"]
    }


def kinds_of(wrapper):
    replicas = {"fsdp_replicas"} if wrapper == "hsdp" else set()
    return {"ddp"} if wrapper == "ddp" else {"fsdp_weights", "fsdp_gradients"} | replicas
