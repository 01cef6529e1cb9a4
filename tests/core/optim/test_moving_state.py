"""Optimizer state goes where the model goes: between wrappers, formats and devices."""

import functools
import itertools
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import assert_same_bits, error, largest, normal
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from msamp.optim import LBAdamW

WRAPPERS = {
    "plain": lambda model: model,
    "ddp": DistributedDataParallel,
    "fsdp1": lambda model: FullyShardedDataParallel(model, device_id="cpu", use_orig_params=True),
    "flat": lambda model: FullyShardedDataParallel(model, device_id="cpu"),
    "fsdp2": lambda model: fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,))),
}
FULL = states.StateDictOptions(full_state_dict=True)


def made(wrapper="plain", kind=LBAdamW):
    torch.manual_seed(0)
    model = WRAPPERS[wrapper](nn.Sequential(nn.Linear(50, 31), nn.Tanh(), nn.Linear(31, 6)))
    return model, kind(model.parameters(), lr=0.01)


def train(model, optimizer, steps):
    for step in steps:
        model(normal(4, 50, seed=step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def checkpoint(model, optimizer, options=None):
    both = states.get_state_dict(model, optimizer, options=options)
    return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))


def next_update(model, optimizer):
    def weights():
        found = states.get_model_state_dict(model, options=FULL)
        return torch.cat([value.flatten() for value in found.values()])

    before = weights()
    train(model, optimizer, [9])
    return weights() - before


def _moved(source, kind, folder):
    saver = train(*made(source, kind), range(5))
    dcp.save(checkpoint(*saver), checkpoint_id=folder)
    whole = pickle.dumps(checkpoint(*saver, FULL))
    expected, errors = next_update(*saver), []
    for target, is_full in itertools.product(WRAPPERS, (False, True)):
        loader = made(target)
        state = pickle.loads(whole) if is_full else checkpoint(*loader)
        if not is_full:
            dcp.load(state, checkpoint_id=folder)
        states.set_state_dict(*loader, **state, options=FULL if is_full else None)
        errors.append(error(next_update(*loader), expected))
        assert all("exp_avg_codes" in state for state in loader[1].state.values())
    return largest(errors)


@pytest.mark.parametrize("source", WRAPPERS)
@pytest.mark.parametrize(("kind", "bound"), [(LBAdamW, 1e-3), (torch.optim.AdamW, 0.03)])
def test_a_checkpoint_loads_under_every_other_wrapper(ranks, tmp_path, source, kind, bound):
    assert largest(ranks(2).run(_moved, source, kind, tmp_path)) < bound


def _flattened(wrapper, folder):
    options = states.StateDictOptions(flatten_optimizer_state_dict=True)
    for kind, bound in ((LBAdamW, 0), (torch.optim.AdamW, 0.03)):
        saver, loader = train(*made(wrapper, kind), range(5)), made(wrapper)
        dcp.save(checkpoint(*saver, options), checkpoint_id=folder / kind.__name__)
        dcp.load(state := checkpoint(*loader, options), checkpoint_id=folder / kind.__name__)
        states.set_state_dict(*loader, **state, options=options)
        assert error(next_update(*loader), next_update(*saver)) <= bound


@pytest.mark.parametrize("wrapper", ["plain", "fsdp2"])
def test_a_flattened_state_dict_loads(ranks, tmp_path, wrapper):
    ranks(2).run(_flattened, wrapper, tmp_path)


def _in_place(wrapper, folder):
    saver, new, used = train(*made(wrapper), range(5)), made(wrapper), train(*made(wrapper), [0, 1])
    dcp.save(checkpoint(*saver), checkpoint_id=folder)
    for loader in (new, used):
        dcp.load(checkpoint(*loader), checkpoint_id=folder)
    assert_same_bits(next_update(*new), next_update(*saver))
    with pytest.raises(RuntimeError, match="pass it to set_state_dict"):
        used[1].step()


@pytest.mark.parametrize("wrapper", ["plain", "fsdp2"])
def test_a_load_without_set_state_dict_works_or_raises(ranks, tmp_path, wrapper):
    ranks(2).run(_in_place, wrapper, tmp_path)


def _from_low_bit():
    saver = train(*made(), range(5))
    saved = pickle.dumps((saver[0].state_dict(), saver[1].state_dict()))
    weights, state = pickle.loads(saved)
    assert state["state"][0]["exp_avg"]["codes"].dtype == torch.uint8
    model, optimizer = made("fsdp2")
    states.set_model_state_dict(model, weights, options=FULL)
    optimizer.load_state_dict(state)
    assert error(next_update(model, optimizer), next_update(*saver)) < 1e-3
    with pytest.raises(ValueError, match="stock_state_dict"):
        made("fsdp1")[1].load_state_dict(state)


def test_a_plain_low_bit_state_loads_under_fsdp2_and_fsdp1_names_the_way(ranks):
    ranks(2).run(_from_low_bit)


def _from_codes(wrapper, folder):
    saved = torch.load(Path(__file__).parents[2] / "fixtures/checkpoint_0.1.1.pt")
    dcp.save(saved["checkpoint"], checkpoint_id=folder)
    dcp.load(state := checkpoint(*(loader := made(wrapper))), checkpoint_id=folder)
    states.set_state_dict(*loader, **state)
    return error(next_update(*loader), saved["next_update"])


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_distributed_checkpoint_of_codes_loads_as_any_other(ranks, tmp_path, wrapper):
    """Release 0.1.1 wrote those for an unsharded model."""
    assert largest(ranks(2).run(_from_codes, wrapper, tmp_path)) < 1e-3


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("source", ["stock", "float16", "format 1"])
def test_a_distributed_checkpoint_of_a_plain_state_dict_loads_whatever_it_holds(tmp_path, source):
    kinds = {"stock": torch.optim.AdamW, "float16": functools.partial(LBAdamW, betas=(0.99, 0.999))}
    saver = train(*made(kind=kinds.get(source, LBAdamW)), range(5))
    saved = saver[1].state_dict()
    if source == "format 1":  # It is of the same run.
        old = torch.load(Path(__file__).parents[2] / "fixtures/checkpoint_0.1.1.pt")["checkpoint"]
        saved["state"] = dict(enumerate(old["optim_state_dict"]["state"].values()))
        saver[1].load_state_dict(saved)
    dcp.save(saved, checkpoint_id=tmp_path)
    model, optimizer = train(*made(), [0])
    model.load_state_dict(saver[0].state_dict())
    dcp.load(state := optimizer.state_dict(), checkpoint_id=tmp_path)
    optimizer.load_state_dict(state)
    assert error(next_update(model, optimizer), next_update(*saver)) < 0.03


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_any_other_key_that_a_checkpoint_lacks_is_still_refused(tmp_path):
    saved = checkpoint(*train(*made(), [0]))
    del saved["optim_state_dict"]["state"]["0.bias"]["exp_avg"]
    dcp.save(saved, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*0\.bias\.exp_avg"):
        dcp.load(checkpoint(*made()), checkpoint_id=tmp_path)


@pytest.mark.parametrize("pickled", [False, True])
def test_the_usual_offload_loop_moves_all_the_state(pickled):
    def move(to):
        for state in optimizer.state.values():
            for key, value in state.items():
                if torch.is_tensor(value):
                    state[key] = to(value)

    model, optimizer = train(*made(), range(2))
    if pickled:  # With its state as a state dict has it.
        saved = optimizer.state_dict()["state"].values()
        optimizer.state.update(zip(model.parameters(), saved, strict=True))
        model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    move(torch.clone)
    move(lambda value: value.cpu())
    assert_same_bits(next_update(model, optimizer), next_update(*train(*made(), range(2))))
    move(lambda value: value.to("meta"))
    assert [leaf.is_meta for leaf in tree_leaves(list(optimizer.state.values()))] == [True] * 12


def _zero_redundancy():
    def build():
        return made("ddp", lambda weights, lr: ZeroRedundancyOptimizer(weights, LBAdamW, lr=lr))

    saver, loader = train(*build(), range(3)), build()
    saver[1].consolidate_state_dict(0)
    dist.broadcast_object_list(box := [None if dist.get_rank() else saver[1].state_dict()])
    loader[0].load_state_dict(saver[0].state_dict())
    loader[1].load_state_dict(pickle.loads(pickle.dumps(box[0])))
    assert_same_bits(next_update(*loader), next_update(*saver))


def test_zero_redundancy_optimizer_resumes(ranks):
    ranks(2).run(_zero_redundancy)
