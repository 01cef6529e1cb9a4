"""Low-bit Adam with its second moment in one byte."""

from pathlib import Path

import fsdp_runs as runs
import pytest
import torch
from checks import assert_same_bits, error, largest, normal
from torch import nn

from msamp._kernels import moments
from msamp.optim import LBAdam, LBAdamW

TWO_BYTES = {"exp_avg_sq_dtype": torch.uint8}


def test_every_code_reads_as_the_format_says():
    codes = torch.arange(256, dtype=torch.uint8)
    roots = moments.read_second(moments.Moment(codes, torch.ones(2)), 256).sqrt()
    assert roots.tolist() == [
        0,
        *(2 ** (code // 16) * (1 + code % 16 / 16) for code in range(1, 256)),
    ]


def _updates(optimizer, gradients):
    parameter = optimizer.param_groups[0]["params"][0]
    for gradient in gradients:
        parameter.grad = gradient
        parameter.data.zero_()
        optimizer.step()
        yield parameter.detach().clone()


def test_a_small_gradient_beside_a_large_one_never_explodes():
    sizes = 10.0 ** torch.linspace(-12, 0, 128).repeat(8)
    # The large ones die away, and the small ones come in bursts.
    gradients = [
        normal(1024, seed=step) * sizes * (sizes < 0.01 if step > 50 else 1) * (step % 7 < 2)
        for step in range(600)
    ]
    exact, ours = (
        torch.stack(
            [*_updates(kind([nn.Parameter(torch.zeros(1024))], 1.0, eps=1e-20, **o), gradients)]
        )
        for kind, o in ((torch.optim.Adam, {}), (LBAdam, TWO_BYTES))
    )
    assert largest(ours.abs().amax(0) / exact.abs().amax(0)) < 2
    assert error(ours[:, sizes > 1e-3], exact[:, sizes > 1e-3]) < 0.15


def _bytes_and_resumed(generation):
    model = runs.gpt(128, depth=1).bfloat16()
    count = sum(p.numel() for p in model.parameters())
    model = runs.shard(model, generation)
    optimizer = LBAdamW(model.parameters(), **TWO_BYTES)
    runs.train(model, optimizer, [0, 1])

    def nbytes(held):
        tensors = (t for t in torch.utils._pytree.tree_leaves(held) if t is not None)
        storages = [getattr(t, "_local_tensor", t).untyped_storage() for t in tensors]
        return sum({s.data_ptr(): s.nbytes() for s in storages}.values()) / count

    resumed = LBAdamW(model.parameters())
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.param_groups[0]["exp_avg_sq_dtype"] == "uint8"
    for parameter in optimizer.state:
        got, expected = (o.get_moment(parameter, "exp_avg_sq") for o in (resumed, optimizer))
        assert_same_bits(*(getattr(each, "_local_tensor", each) for each in (got, expected)))
    states = list(optimizer.state.values())
    return nbytes(states), nbytes([states, [(p, p.grad) for p in model.parameters()]])


@pytest.mark.parametrize("generation", [1, 2])
def test_under_fsdp_the_whole_state_takes_six_bytes_and_reloads(ranks, generation):
    of_moments, whole = map(sum, zip(*ranks(2).run(_bytes_and_resumed, generation), strict=True))
    print(f"{of_moments:.3f} and {whole:.3f} bytes a parameter")
    assert 2 < of_moments <= 2.2
    assert 6 < whole <= 6.2


def test_a_stored_state_opens():
    stored = torch.load(Path(__file__).parents[2] / "fixtures/lbadamw_two_bytes_v1.pt")
    optimizer = LBAdamW([parameter := nn.Parameter(torch.zeros(200))])
    optimizer.load_state_dict(stored["optimizer"])
    assert_same_bits(optimizer.get_moment(parameter, "exp_avg_sq"), stored["exp_avg_sq"])
