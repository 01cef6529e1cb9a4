"""`enable` and the older switches, with each other and with join, copies and the compiler."""

import copy
import io

import fsdp_runs as runs
import pytest
import torch
import torch.distributed as dist
from checks import TWO_ROUNDINGS, assert_replicated, error, normal
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from wrappers import assert_equal, evaluate, kinds_of, rounded_kinds, wrapped

import msamp
from msamp.fsdp import FP8FullyShardedDataParallel, FsdpReplacer, enable_fp8


def _initialize_then_fsdp(wrapper):
    model, _ = msamp.initialize(runs.gpt())
    model = wrapped(model, wrapper)
    assert_equal(evaluate(model), evaluate(wrapped(runs.gpt(), wrapper)))
    runs.update(model)
    assert rounded_kinds() == {"fsdp_gradients"}

    model, _ = msamp.initialize(runs.gpt())
    if wrapper == "fsdp1":
        model = FP8FullyShardedDataParallel(model, device_id=runs.DEVICE)
    else:
        evaluate(model := wrapped(model, wrapper))
        enable_fp8(enable_fp8(model))
    runs.update(msamp.initialize(model)[0])
    assert rounded_kinds() == kinds_of(wrapper)

    model, _ = msamp.initialize(runs.gpt(), opt_level="O2")
    update = runs.update(wrapped(model, wrapper))[0]
    assert (
        runs.worst_error(update, runs.update(wrapped(runs.gpt(), wrapper))[0]) < runs.UPDATE_BOUND
    )
    assert {each.dtype for each in update.values()} == {torch.float32}


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_the_older_switches_work_with_fsdp_in_any_order(ranks, wrapper):
    ranks(2).run(_initialize_then_fsdp, wrapper)


def _joined(batches, divide):
    def gradients(switch):
        torch.manual_seed(0)
        switch(model := nn.Linear(64, 64))
        ddp, found = DistributedDataParallel(model), []
        with ddp.join(divide_by_initial_world_size=divide):
            for step in range(batches[dist.get_rank()]):
                ddp.zero_grad()
                ddp(normal(4, 64, seed=step + 9 * dist.get_rank())).square().sum().backward()
                found.append(model.weight.grad.clone())
        return found

    expected = gradients(lambda model: None)
    for switch in (msamp.initialize, msamp.enable):
        for got, stock in zip(gradients(switch), expected, strict=True):
            assert 0.01 < error(got, stock) < TWO_ROUNDINGS


@pytest.mark.parametrize("divide", [True, False])
@pytest.mark.parametrize("batches", [(3, 0), (1, 3)], ids=str)
def test_join_gives_stocks_gradients(ranks, batches, divide):
    ranks(2).run(_joined, batches, divide)


def _copies():
    def pickled(ddp):
        torch.save(ddp, saved := io.BytesIO())
        return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)

    for switch in (msamp.initialize, msamp.enable):
        for make_copy in (copy.deepcopy, pickled):
            model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
            argument = "exclude" if switch is msamp.enable else "exclude_traffic"
            switch(ddp := DistributedDataParallel(model), **{argument: "0.weight"})
            msamp.reset_stats()
            (copied := make_copy(ddp))(normal(2, 64, seed=dist.get_rank())).sum().backward()
            assert rounded_kinds() == {"ddp"}
            assert msamp.stats()["ddp"]["exact"]["excluded"] == 64 * 64
            assert_replicated(copied.module[1].weight.grad)
    ddp = DistributedDataParallel(nn.Linear(64, 64))
    ddp.register_comm_hook(msamp.ddp.FP8HookState(), msamp.ddp.fp8_compress_hook)
    with pytest.warns(UserWarning, match="loses its communication hook"):
        msamp.enable(copied := copy.deepcopy(ddp))
    msamp.reset_stats()
    copied(normal(2, 64)).sum().backward()
    assert rounded_kinds() == {"ddp"}


def test_a_copy_of_ddp_compresses_or_warns(ranks):
    ranks(2).run(_copies)


def _compiled_units(gemm):
    from torch._dynamo.testing import CompileCounterWithBackend
    from transformers.pytorch_utils import Conv1D

    def run(backend):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(64, 96), nn.Tanh(), Conv1D(64, 96)) for _ in range(3)]
        FsdpReplacer.replace(nn.Sequential(*blocks), gemm=gemm, include_head=True)
        blocks = [
            torch.compile(b, fullgraph=True, backend=backend) if backend else b for b in blocks
        ]
        model = nn.Sequential(*(fully_shard(nn.Sequential(block)) for block in blocks))
        msamp.enable(fully_shard(model))
        saved, x = [], normal(16, 64).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            output = model(x)
        output.square().sum().backward()
        decoded = [t for t in saved if type(t) is torch.Tensor and t.numel() == 64 * 96]
        with msamp.exact(model):
            exact = model(x)
        return len(decoded), output, exact, x.grad, *(p.grad.to_local() for p in model.parameters())

    compiler = CompileCounterWithBackend("aot_eager")
    compiled, eager = run(compiler), run(None)
    assert compiled[0] == 0  # No weight's values wait for backward.
    torch.testing.assert_close(compiled, eager)
    assert compiler.frame_count <= 2  # The blocks share their graphs.
    torch._dynamo.reset()


@pytest.mark.parametrize("gemm", [True, False])
def test_an_fp8_linear_under_fsdp2_compiles_whole(ranks, gemm):
    ranks(2).run(_compiled_units, gemm)
