"""Models whose layers torchao has converted, with our gradients, gathers and optimizer."""

import fsdp_runs as runs
import pytest
import torch
from checks import error
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp.optim import LBAdamW


def converted(own_gather=False):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=own_gather)
    return convert_to_float8_training(
        runs.lossless_gpt(), config=config, module_filter_fn=lambda _, name: name != "head"
    )


def _trained(wrapper, ours):
    model = converted(own_gather=wrapper == "its own gather")
    if wrapper == "ddp":
        model = DistributedDataParallel(
            msamp.initialize(model, opt_level="O2", keep_dtype=True)[0] if ours else model
        )
    else:
        model = runs.shard(model, 1 if wrapper == "fsdp1" else 2, msamp.Recipe() if ours else None)
    assert sum(type(layer).__name__ == "Float8Linear" for layer in model.modules()) == 8
    optimizer, losses = (LBAdamW if ours else torch.optim.AdamW)(model.parameters(), 1e-3), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(loss := model(runs.batch(0)))
        loss.backward()
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    return torch.stack(losses) - losses[0], msamp.decisions(model)


def _compared(wrapper):
    (got, decisions), (expected, _) = _trained(wrapper, True), _trained(wrapper, False)
    assert expected[-1] < -0.5
    assert error(got, expected) < 0.03
    kind = "ddp" if wrapper == "ddp" else "fsdp_gradients"
    assert runs.share_sent(msamp.stats(), kind) < 0.3
    return next(each.weight for name, each in decisions.items() if name.endswith("0.up.weight"))


@pytest.mark.parametrize(
    ("wrapper", "weight"),
    [
        ("ddp", "replicated"),
        ("fsdp1", None),
        ("fsdp2", None),
        ("its own gather", "has its own gather"),
    ],
)
def test_it_trains_as_with_torchao_alone(ranks, wrapper, weight):
    assert ranks(2).run(_compared, wrapper) == [weight] * 2
