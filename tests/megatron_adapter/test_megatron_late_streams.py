"""Megatron on a model of a GPU, with late streams and an allocator that poisons memory."""

import functools

import pytest
import torch
from late_gpu import waits_that_matter
from megatron_runs import OVERLAPPED, Run, layout


def trained(settings):
    run = Run({}, **settings)
    run.train(range(2))
    return torch.cat([run.masters(), run.weights()])


def _waits(parallel, settings):
    with layout(**parallel):
        return waits_that_matter(functools.partial(trained, settings))


@pytest.mark.parametrize(
    ("parallel", "settings"),
    [({}, {"ddp": OVERLAPPED}), ({"tp": 2}, {"sequence_parallel": True})],
    ids=["data", "tensor"],
)
def test_results_do_not_depend_on_the_streams_and_each_wait_is_needed(ranks, parallel, settings):
    for files in ranks(2).run(_waits, parallel, settings):
        assert "work.py" in files
