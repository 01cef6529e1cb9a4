"""ZeRO on a model of a GPU, and the overlap of its buckets."""

import functools
from unittest import mock

import deepspeed_runs as runs
import pytest
import torch
from late_gpu import waits_that_matter


def trained(stage):
    runs.train(engine := runs.build(runs.config(stage, "O3")), steps=2)
    return runs.flat(runs.masters(engine))


@pytest.mark.parametrize(
    ("stage", "files"),
    [(2, {"_reducer.py", "_flat_weights.py"}), (3, {"_reducer.py", "_sharded_weights.py"})],
)
def test_results_do_not_depend_on_the_streams_and_each_wait_is_needed(ranks, stage, files):
    found = ranks(2).run(waits_that_matter, functools.partial(trained, stage))
    assert found == [files | {"work.py"}] * 2


def _late_buckets(settings):
    runs.deepspeed()
    from msamp_deepspeed import _late_buckets, _reducer

    order, start, wait = [], _reducer.GradientReducer.reduce_to_owners, _reducer.Pending.wait

    def starting(*arguments):
        order.append(pending := start(*arguments))
        return pending

    def waiting(pending):
        order.extend("w" for each in [*order] if each is pending)
        wait(pending)

    def masters():
        order.clear()
        runs.train(engine := runs.build(settings), steps=2)
        return runs.flat(runs.masters(engine)), "".join(e if e == "w" else "s" for e in order)

    with (
        mock.patch.object(_reducer.GradientReducer, "reduce_to_owners", starting),
        mock.patch.object(_reducer.Pending, "wait", waiting),
    ):
        late, late_order = masters()
        with mock.patch.object(_late_buckets, "MOST_VALUES", 0):
            prompt, prompt_order = masters()
    assert late.isfinite().all()
    assert torch.equal(late, prompt)
    assert late_order.startswith("ssw")
    assert "ss" not in prompt_order


@pytest.mark.parametrize(
    "settings",
    [
        runs.config(1, "O1"),
        runs.config(2, "O3", gradient_accumulation_steps=2),
        runs.config(2, "O1", zero={"overlap_comm": True, "reduce_bucket_size": 10_000}),
        runs.config(2, "O1", data_types={"grad_accum_dtype": "fp32"}),
        runs.config(2, "O2", zero={"offload_optimizer": {"device": "cpu"}}),
    ],
    ids=["stage 1", "accumulation", "overlap_comm", "float32 sums", "offload"],
)
def test_a_bucket_starts_before_the_last_is_waited_for_with_the_same_results(ranks, settings):
    ranks(2).run(_late_buckets, settings)
