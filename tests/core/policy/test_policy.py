"""Which parameters stay exact: the rule, and that DDP and both FSDPs follow it."""

import copy
import pickle

import fsdp_runs as runs
import pytest
import torch
import torch.distributed as dist
from checks import TWO_ROUNDINGS, assert_same_bits, error, normal
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp._bench.gpt import Block
from msamp.ddp import FP8HookState, fp8_compress_hook
from msamp.distributed.policy import Decision, decide
from msamp.fsdp import FP8FullyShardedDataParallel, enable_fp8

ALWAYS = msamp.Recipe(min_numel=0)


def reasons(model, **options):
    decided = decide(model, ALWAYS, **options)
    return {name: decided[p].weight for name, p in model.named_parameters() if p.dim() > 1}


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    return MixtralForCausalLM(MixtralConfig(num_hidden_layers=2, use_cache=False, **sizes, **heads))


def test_a_mixture_of_experts_has_its_embedding_head_and_routers_exact():
    found = reasons(mixtral())
    assert {name: reason for name, reason in found.items() if reason} == {
        "model.embed_tokens.weight": "embedding",
        "model.layers.0.mlp.gate.weight": "router",
        "model.layers.1.mlp.gate.weight": "router",
        "lm_head.weight": "output head",
    }
    assert "model.layers.1.mlp.experts.down_proj" in found


def module(**children):
    return nn.ModuleDict(children)


def linear(outputs=8):
    return nn.Linear(8, outputs)


def blocks():
    return nn.ModuleList(module(gate=linear(), up=linear(50)) for _ in range(2))


@pytest.mark.parametrize(
    ("model", "exact"),
    [
        (module(tokens=nn.Embedding(50, 8), layers=blocks(), output=linear(50)), ["output"]),
        (module(tokens=nn.Embedding(50, 8), out=linear(50), layers=blocks(), p=linear()), ["out"]),
        (module(stem=nn.Conv1d(8, 8, 3), fc=linear(10)), ["stem", "fc"]),
        (module(head=nn.Sequential(linear(), linear()), body=linear()), ["head.0", "head.1"]),
        (module(gate=linear(), experts=blocks()), ["gate"]),
        (module(router=module(dense=linear()), mlp=linear()), ["router.dense"]),
        (module(tokens=nn.Embedding(50, 8), out=linear(50), score=linear()), ["out", "score"]),
        (
            module(value_head=linear(), mtp_heads=nn.Sequential(linear())),
            ["value_head", "mtp_heads.0"],
        ),
        (nn.Sequential(linear(), linear()), []),
    ],
    ids=[
        "last",
        "widest",
        "classifier",
        "named",
        "gate",
        "router",
        "two",
        "suffixes",
        "part of a model",
    ],
)
def test_heads_and_routers_are_found_by_name_or_by_place(model, exact):
    found = {name.removesuffix(".weight") for name, reason in reasons(model).items() if reason}
    assert found - {"tokens"} == set(exact)


@pytest.mark.parametrize(
    ("patterns", "excluded"),
    [
        ("1.up.weight", {"1.up.weight"}),
        ([" up "], {"0.up.weight", "1.up.weight"}),
        (("0", "*.gate.w*"), {"0.gate.weight", "0.up.weight", "1.gate.weight"}),
    ],
)
def test_parameters_and_modules_can_be_excluded_by_name_or_pattern(patterns, excluded):
    found = reasons(blocks(), exclude_traffic=patterns)
    assert {name for name, reason in found.items() if reason == "excluded"} == excluded


def test_a_pattern_that_names_nothing_is_refused_but_in_a_pipeline_stage():
    with pytest.raises(ValueError, match="'gaet', which names no module or parameter"):
        decide(blocks(), exclude_traffic="gaet")
    with pytest.raises(TypeError, match="names or patterns, but got 3"):
        decide(blocks(), exclude_traffic=[3])
    with pytest.warns(UserWarning, match="this pipeline stage"):
        decide(blocks(), exclude_traffic="gaet", partial=True)


def _sharded(generation, **options):
    if generation == 1:
        return runs.shard(runs.gpt(), 1, exclude_traffic="1.up", **options)
    return enable_fp8(runs.shard(runs.gpt(), 2, None), exclude_traffic="1.up")


def _by_hand():
    """The inner units cannot know what they are in the whole model."""
    model = runs.gpt()
    options = {"device_id": runs.DEVICE, "use_orig_params": False}
    model.head = FP8FullyShardedDataParallel(model.head, **options)
    model.blocks[1] = FP8FullyShardedDataParallel(model.blocks[1], **options)
    return FP8FullyShardedDataParallel(model, exclude_traffic="1.up.*", **options)


def _under_fsdp(build, *arguments):
    model, masters, seen = build(*arguments), runs.gpt().state_dict(), {}
    decisions = msamp.decisions(model)
    assert decisions.keys() == masters.keys()
    assert decisions["head.weight"] == Decision("output head", None)
    assert decisions["blocks.1.up.weight"] == Decision("excluded", "excluded")
    assert decisions["blocks.0.up.weight"] == Decision(None, None)
    assert decisions["norm.weight"] == Decision("one-dimensional", "below min_numel")
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            key = f"{name}.weight".replace("_fsdp_wrapped_module.", "")
            layer.register_forward_pre_hook(
                lambda layer, _, key=key: seen.update({key: layer.weight.detach() * 1})
            )
    model(runs.batch(0)).backward()
    assert len(seen) == 9
    for name, weight in seen.items():
        assert (error(weight, masters[name]) == 0) == bool(decisions[name].weight), name
    return msamp.stats()["fsdp_gradients"]["exact"]["excluded"]


@pytest.mark.parametrize("how", [(_sharded, 1), (_sharded, 2), (_by_hand,)], ids=["1", "2", "hand"])
def test_fsdp_gathers_exactly_what_it_lists(ranks, how):
    assert ranks(2).run(_under_fsdp, *how) == [256 * 64 + 256] * 2


def _experts():
    model, tokens = mixtral(), normal(2, 8).abs().mul(50).long()
    policy, units = MixedPrecisionPolicy(torch.bfloat16), type(model.model.layers[0])
    runs.shard(model, 2, units=units, replace=False, mp_policy=policy)
    model(tokens, labels=tokens).loss.backward()
    return runs.share_sent(msamp.stats(), "fsdp_weights")


def test_mixtrals_weights_take_little_over_half_of_bf16s_bytes(ranks):
    assert all(share <= 0.55 for share in ranks(2).run(_experts))


def _under_ddp(how):
    def gradients(wrapped):
        wrapped.zero_grad()
        wrapped(normal(2, 4, 64, seed=dist.get_rank())).square().mean().backward()
        return wrapped.module.up.weight.grad, wrapped.module.down.weight.grad

    block = Block(64)
    expected = gradients(DistributedDataParallel(copy.deepcopy(block)))
    if how == "initialize":
        block = copy.deepcopy(msamp.initialize(block, exclude_traffic="up")[0])
    model = DistributedDataParallel(block)
    if how != "initialize":
        state = FP8HookState(model=block, exclude_traffic="up")
        model.register_comm_hook(state, fp8_compress_hook)
    if how == "pickled":
        with pytest.raises(ValueError, match="would lose exclude_traffic"):
            pickle.dumps(state)
        gradients(model)
        model = DistributedDataParallel(copy.deepcopy(block))
        model.register_comm_hook(pickle.loads(pickle.dumps(state)), fp8_compress_hook)
    up, down = gradients(model)
    assert_same_bits(up, expected[0])
    assert 0.01 < error(down, expected[1]) < TWO_ROUNDINGS
    decisions = msamp.decisions(model)
    assert decisions["module.up.weight"] == Decision("replicated", "excluded")
    assert decisions["module.down.weight"] == Decision("replicated", None)


@pytest.mark.parametrize("how", ["hook", "pickled", "initialize"])
def test_ddp_leaves_excluded_gradients_exact(ranks, how):
    ranks(2).run(_under_ddp, how)


def test_a_model_under_no_integration_has_no_decisions():
    assert msamp.decisions(blocks()) == {}
    with pytest.raises(TypeError, match="needs model="):
        FP8HookState(exclude_traffic="up")
