"""The int2 format and error feedback, from a single collective to a resumed run."""

import io
from unittest import mock

import fsdp_runs as runs
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import assert_replicated, assert_same_bits, error, heavy_tailed, normal
from commands import ROOT
from kernel_cases import encoded
from schedules import SCHEDULES, schedule
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from wrappers import assert_equal, wrapped

import msamp
import msamp.distributed as md
from msamp import Recipe
from msamp._checkpoints import own_part
from msamp._formats import INT2
from msamp._kernels import codec
from msamp.ddp import FP8HookState, fp8_compress_hook

TWO_BITS, FED = Recipe("int2"), Recipe("int2", error_feedback=True)
LAYOUTS = [(0, 1), (0, 1, 2), (0, 0, 1, 1), (0, 0, 0, 1, 1)]


def _rounded(x, seed):
    return codec.decoded(encoded(x, INT2, seed=seed << 16), numel=len(x))


@pytest.mark.parametrize("x", [normal(4000), heavy_tailed(4096) ** 3, normal(4096).relu()])
def test_one_rounding_is_unbiased_also_with_heavy_tails_and_zeros(x):
    rounded = torch.stack([_rounded(x, seed) for seed in range(400)])
    assert error(rounded.mean(0), x) < 1.3 * error(rounded[0], x) / 400**0.5


def _one_call():
    def values(rank):
        x = heavy_tailed(400, 200, seed=rank)
        x[5], x[100:140] = 0, 0
        return x

    exact, results = values(0) + values(1), []
    for _ in range(50):
        md.all_reduce(x := values(dist.get_rank()), recipe=TWO_BITS)
        results.append(x)
    assert_replicated(x)
    assert 0.4 < error(x, exact) < 0.6
    assert error(torch.stack(results).mean(0), exact) < 0.08
    assert not x[5].any()
    assert not x[100:140].any()
    sent = msamp.stats()["all_reduce"]
    assert sent["bytes_sent"] / (sent["bytes_if_exact"] / 2) < 0.142
    for special in (torch.inf, torch.nan):
        x[7, 7] = special if dist.get_rank() else 1
        md.all_reduce(x, recipe=TWO_BITS)
        assert not x[7, 7].isfinite()


def test_errors_average_out_and_zeros_and_overflows_survive(ranks):
    ranks(2).run(_one_call)


def _on_equal_ranks():
    md.reduce_scatter_tensor(own := torch.empty(8192), normal(4 * 8192), recipe=TWO_BITS)
    assert error(own / 4, normal(4, 8192)[dist.get_rank()]) < 1.1 * 0.37 / 4**0.5


def test_each_rank_has_a_rotation_of_its_own(ranks):
    ranks(nodes=range(4)).run(_on_equal_ranks)


class _Given(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(rows, 128) for rows in (120, 60))

    def forward(self, x, used=2):
        return sum((w * x[: len(w)]).sum() for w in list(self.weights)[:used])


def _switched(wrapper, recipe):
    model, size = _Given(), dist.get_world_size()
    if wrapper == "ddp":
        model = DistributedDataParallel(model, bucket_cap_mb=0.02, find_unused_parameters=True)
    else:
        shape, names = ((2, 2), ("copy", "shard")) if wrapper == "hsdp" else ((size,), None)
        fully_shard(model, mesh=dist.init_device_mesh("cpu", shape, mesh_dim_names=names))
    return model, msamp.enable(model, recipe, weights=False)


def _gradient(model, factor=1.0, seed=0, used=2):
    model.zero_grad()
    model(factor * normal(120, 128, seed=100 * seed + dist.get_rank()), used).backward()
    gradients = (p.grad for p in model.parameters() if p.grad is not None)
    return (
        torch.cat([g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients]) / factor
    )


def _exact(seed=0):
    size = dist.get_world_size()
    mean = sum(normal(120, 128, seed=100 * seed + rank) for rank in range(size)) / size
    return torch.cat([mean, mean[:60]])


def _residuals(handle):
    return own_part(handle.state_dict())["residuals"]


def _with_feedback(wrapper, name, rails):
    with schedule(name, lane_bytes=30_000):
        model, handle = _switched(wrapper, FED)
        mean = torch.stack([_gradient(model) for _ in range(50)]).mean(0)
    assert_replicated(mean)
    assert error(mean, _exact()) < 0.03
    held = sum(each.nbytes for each in _residuals(handle).values())
    assert held < 1.1 * mean.numel() / rails


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("nodes", LAYOUTS, ids=str)
def test_feedback_cancels_the_error_in_a_byte_for_each_own_value(ranks, nodes, wrapper, name):
    ranks(nodes=nodes).run(_with_feedback, wrapper, name, min(map(nodes.count, nodes)))


def test_feedback_under_hsdp(ranks):
    ranks(4).run(_with_feedback, "hsdp", "sends", 1 / 1.5)


def _through_trouble(wrapper, format, bound):
    model, _ = _switched(wrapper, Recipe(format, error_feedback=True))
    factors = [1, 1, 1e4, 1, 2, 4, 2**-10, float("inf"), 1, 30, 1]  # Spikes, loss scales, a skip.
    for seed, factor in enumerate(factors):
        got = _gradient(model, factor, seed)
        assert factor == float("inf") or error(got, _exact(seed)) < bound, factor
    sums = [_gradient(model, used=1 + step % 2) for step in range(60)]
    assert len(sums[0]) == 120 or not sums[0][120:].any()
    assert error(torch.stack(sums[1::2]).mean(0)[120:], _exact()[120:]) < bound / 20


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    ("format", "bound"), [("e4m3", 0.055), ("int8", 0.03), ("e2m1", 0.22), ("int2", 0.7)]
)
def test_feedback_under_spikes_loss_scales_and_unused_parameters(ranks, wrapper, format, bound):
    ranks(2).run(_through_trouble, wrapper, format, bound)


def _train(wrapper, recipe, steps, state=None, muon=False):
    """The weights stay as they are, so that only the handle has a state."""
    model = wrapped(runs.gpt(), wrapper)
    handle, generator = msamp.enable(model, recipe), torch.get_rng_state()
    matrices = [p for name, p in model.named_parameters() if "up.weight" in name]
    optimizer = torch.optim.Muon(matrices, 0.0) if muon else torch.optim.SGD(matrices, 0.0)
    if state is not None:
        handle.load_state_dict(torch.load(io.BytesIO(state), weights_only=True))
    for step in steps:
        model.zero_grad()
        model(runs.batch(step)).backward()
        optimizer.step()
    assert torch.equal(torch.get_rng_state(), generator)
    torch.save(handle.state_dict(), saved := io.BytesIO())
    gradients = [getattr(p.grad, "_local_tensor", p.grad) for p in model.parameters()]
    return gradients, saved.getvalue(), handle


def _resumed(wrapper, recipe, muon):
    expected, _, handle = _train(wrapper, recipe, range(4), muon=muon)
    saved = _train(wrapper, recipe, range(2), muon=muon)[1]
    assert_equal(_train(wrapper, recipe, range(2, 4), saved, muon)[0], expected)
    names = {name.split()[0] for name in _residuals(handle)}
    assert len(names) == (2 if muon else 8 if recipe.error_feedback else 0)


@pytest.mark.parametrize(
    ("wrapper", "recipe", "muon"),
    [
        *((wrapper, TWO_BITS, False) for wrapper in ("ddp", "fsdp1", "fsdp2", "hsdp")),
        *((wrapper, FED, False) for wrapper in ("ddp", "fsdp2", "hsdp")),
        *((wrapper, TWO_BITS, True) for wrapper in ("ddp", "fsdp2")),
    ],
)
def test_a_run_resumes_to_the_bit_and_muon_gets_feedback(ranks, wrapper, recipe, muon):
    ranks(4 if wrapper == "hsdp" else 2).run(_resumed, wrapper, recipe, muon)


def _through_a_distributed_checkpoint(folder, saves):
    (model, handle), (fresh, _) = (_switched("fsdp2", FED) for _ in range(2))
    _gradient(model, seed=saves)
    if saves:
        dcp.save({"new": handle, "old": {"version": 1, "draws": 0}}, checkpoint_id=folder)
        return _gradient(model)
    dcp.load({"new": handle}, checkpoint_id=folder)
    assert bool(_residuals(handle)) == (dist.get_world_size() == 2)
    resumed = _gradient(model)
    dcp.load({"old": handle}, checkpoint_id=folder)
    assert_same_bits(_gradient(model), _gradient(fresh))
    return resumed


def test_a_distributed_checkpoint_keeps_each_ranks_residuals(ranks, tmp_path):
    saved, resumed, _ = (
        ranks(size).run(_through_a_distributed_checkpoint, tmp_path, saves)
        for size, saves in ((2, True), (2, False), (3, False))
    )
    assert_equal(resumed, saved)


class _TwoParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = _Given(), _Given()

    def forward(self, x, used):
        return self.first(x) + self.second(-x)


def _two_switches():
    model = DistributedDataParallel(_TwoParts())
    for part in model.module.children():
        msamp.enable(part, FED)
    mean = torch.stack([_gradient(model) for _ in range(50)]).mean(0)
    assert error(mean, torch.cat([_exact(), -_exact()])) < 0.03


def test_two_models_in_one_wrapper_keep_their_residuals_apart(ranks):
    ranks(2).run(_two_switches)


def _muon_is_asked_again():
    def fed():
        for _ in range(2):
            _gradient(model)
            optimizer.step()
        return len(_residuals(handle))

    model, handle = _switched("ddp", TWO_BITS)
    first, second = model.parameters()
    optimizer, at_first = torch.optim.Muon([first]), handle.state_dict()
    assert fed() == 1
    handle.load_state_dict(at_first)
    assert fed() == 1
    optimizer.add_param_group({"params": [second]})
    assert fed() == 2


def test_muon_keeps_its_feedback_after_a_load_and_gets_it_for_a_new_group(ranks):
    ranks(2).run(_muon_is_asked_again)


def _stored():
    states = torch.load(ROOT / "tests/fixtures/handle_v2.pt", weights_only=True)
    (model, handle), (fresh, _) = (_switched("ddp", FED) for _ in range(2))
    handle.load_state_dict(states[0]["handle"] | states[1]["handle"] | {"draws": 0})
    got, from_zero = _gradient(model), _gradient(fresh)
    if dist.get_world_size() == 2:
        assert_same_bits(got[:2], states[0]["gradient"])
    assert torch.equal(got, from_zero) == (dist.get_world_size() != 2)


@pytest.mark.parametrize("size", [2, 3])
def test_stored_residuals_load_and_on_other_ranks_start_at_zero(ranks, size):
    ranks(size).run(_stored)


def _in_eight_bits(how):
    exact, model = (wrapped(runs.gpt(), "ddp" if how == "hook" else how) for _ in range(2))
    if how == "hook":
        model.register_comm_hook(FP8HookState(recipe=TWO_BITS), fp8_compress_hook)
    else:
        msamp.enable(model, TWO_BITS, weights=False)
    with msamp.audit() as report:
        got = runs.update(model)[0]
    reasons = {n.removeprefix("module."): d.gradient for n, d in msamp.decisions(model).items()}
    assert reasons["tokens.weight"] == "in 8 bits: embedding"
    assert reasons["head.weight"] == "in 8 bits: output head"
    assert reasons["blocks.0.up.weight"] is None
    assert "yes, in 8 bits: embedding" in str(report)
    errors = {n.removeprefix("module."): error(got[n], e) for n, e in runs.update(exact)[0].items()}
    assert errors["tokens.weight"] < 0.04 < 0.2 < errors["blocks.0.up.weight"] < 0.6
    assert not any("8 bits" in why for kind in msamp.stats().values() for why in kind["exact"])


@pytest.mark.parametrize("how", ["ddp", "hook", "fsdp1", "fsdp2"])
def test_what_two_bits_would_harm_has_eight(ranks, how):
    ranks(2).run(_in_eight_bits, how)


def _with_a_hidden_wrapper():
    compiled, direct = (wrapped(runs.gpt(), "ddp") for _ in range(2))
    for model in (compiled, direct):
        model.register_comm_hook(FP8HookState(recipe=TWO_BITS), fp8_compress_hook)
    with mock.patch.object(torch._dynamo.config, "optimize_ddp", False):
        torch.compile(compiled, backend="eager")(runs.batch(0)).backward()
    assert msamp.decisions(compiled)["module.tokens.weight"].gradient == "in 8 bits: embedding"
    with pytest.raises(ValueError, match="needs model="):
        direct.forward(runs.batch(0)).backward()


def test_a_hook_finds_the_embedding_of_a_compiled_model_or_asks_for_the_model(ranks):
    ranks(2).run(_with_a_hidden_wrapper)
    ranks.close()  # Its backward has failed half-way.


def test_a_first_layer_has_eight_bits():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    found = md.policy.decide(model, TWO_BITS)
    assert [found[layer.weight].gradient for layer in model] == ["in 8 bits: first layer", None]


def _refusals():
    for name, call in {
        "FSDP1": lambda: msamp.enable(wrapped(runs.gpt(), "fsdp1"), FED),
        "all_reduce": lambda: md.all_reduce(torch.ones(9), recipe=FED),
        "FP8Group": lambda: md.FP8Group(None, FED),
        "quantize": lambda: msamp.quantize(torch.ones(9), Recipe(error_feedback=True)),
    }.items():
        with pytest.raises(ValueError, match=f"{name} cannot take error_feedback"):
            call()


def test_what_has_no_feedback_refuses_it_by_name(ranks):
    ranks(2).run(_refusals)


def test_two_bits_are_for_gradients_alone():
    assert FED.for_forward() == Recipe("int8")
    for match, call in {
        "forward_format": lambda: Recipe(forward_format="int2"),
        "block_size to be 128": lambda: Recipe("int2", 64),
        "quantize cannot take": lambda: msamp.quantize(torch.ones(9), TWO_BITS),
    }.items():
        with pytest.raises(ValueError, match=match):
            call()
