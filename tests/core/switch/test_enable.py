"""`msamp.enable` and `msamp.exact`, under each of torch's wrappers and in each order."""

import copy
import gc
import io
import warnings
import weakref

import fsdp_runs as runs
import pytest
import torch
import torch.distributed as dist
from checks import error, normal
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from wrappers import (
    WRAPPERS,
    assert_equal,
    each_wrapper,
    evaluate,
    kinds_of,
    rounded_kinds,
    wrapped,
)

import msamp
from msamp.distributed import mappings
from msamp.fsdp import FsdpReplacer


def _strict():
    warnings.filterwarnings("error", "msamp")


class _Adapter(nn.Module):
    """As PEFT's wrappers do, it calls `forward`, and so skips the model's hooks."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner.forward(tokens)


def _in_any_order(wrapper):
    _strict()
    stock = runs.update(wrapped(runs.gpt(), wrapper))[0]
    msamp.enable(model := wrapped(runs.gpt(), wrapper))
    expected = runs.update(model)[0]
    assert rounded_kinds() == kinds_of(wrapper)
    assert 0.01 < runs.worst_error(expected, stock) < runs.UPDATE_BOUND

    def before(model):
        msamp.enable(model)
        return wrapped(model, wrapper)

    def on_the_inner_module(model):
        outer = wrapped(model, wrapper)
        msamp.enable(model)
        return outer

    def after_an_evaluation(model):
        evaluate(model := wrapped(model, wrapper))
        msamp.enable(model)
        return model

    def before_a_bare_evaluation(model):
        msamp.enable(model)
        evaluate(model)
        return wrapped(model, wrapper)

    def twice(model):
        msamp.enable(model, msamp.Recipe("e2m1"), exclude="up")
        evaluate(model := wrapped(model, wrapper))
        msamp.enable(model)
        msamp.enable(model)
        return model

    def on_what_is_copied(model):
        msamp.enable(model)
        torch.save(copy.deepcopy(model), saved := io.BytesIO())
        return wrapped(torch.load(io.BytesIO(saved.getvalue()), weights_only=False), wrapper)

    for order in (
        before,
        on_the_inner_module,
        after_an_evaluation,
        before_a_bare_evaluation,
        twice,
        on_what_is_copied,
    ):
        print(order.__name__)
        assert_equal(runs.update(order(runs.gpt()))[0], expected)


@pytest.mark.parametrize("wrapper", [*WRAPPERS, "hsdp"])
def test_the_update_is_the_same_wherever_the_line_stands(ranks, wrapper):
    ranks(4 if wrapper == "hsdp" else 2).run(_in_any_order, wrapper)


def _through(wrapper):
    _strict()
    for around in (_Adapter, lambda model: torch.compile(model, backend="eager")):
        for late in (False, True):
            model = runs.gpt(depth=1)
            late or msamp.enable(model)
            if wrapper == "fsdp2" and around is not _Adapter:
                outer = around(wrapped(model, wrapper))
            else:
                outer = wrapped(around(model), wrapper)
            late and msamp.enable(model)
            msamp.reset_stats()
            outer(runs.batch(0)).backward()
            assert rounded_kinds() == kinds_of(wrapper), (around, late)
            torch._dynamo.reset()


@each_wrapper
def test_it_reaches_through_adapters_and_the_compiler(ranks, wrapper):
    ranks(2).run(_through, wrapper)


def _root_with_linear_weights():
    def loss(early):
        torch.manual_seed(0)
        model = FsdpReplacer.replace(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)))
        early and msamp.enable(model)
        fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        early or msamp.enable(model)
        (output := model(normal(3, 64))).sum().backward()
        return output, model[0].weight.grad.full_tensor()

    assert_equal(loss(True), loss(False))


def test_a_root_that_fsdp2_has_just_gathered_is_rounded_from_the_first_forward(ranks):
    ranks(2).run(_root_with_linear_weights)


class _Stepper(nn.Module):
    def training_step(self, tokens):
        return self.gpt(tokens)


def _never_called():
    _strict()
    msamp.enable(module := _Stepper())
    module.gpt = wrapped(runs.gpt(), "fsdp2")
    module.training_step(runs.batch(0)).backward()
    assert rounded_kinds() == kinds_of("fsdp2")


def test_a_module_whose_forward_is_never_called_is_found_by_its_children(ranks):
    ranks(2).run(_never_called)


def _changes_nothing_else(wrapper):
    model = wrapped(runs.gpt(), wrapper)
    kinds, before = [type(m) for m in model.modules()], runs.masters(model)
    handle = msamp.enable(model, msamp.Recipe(rounding="stochastic"))
    generator = torch.get_rng_state()
    assert_equal(runs.masters(model), before)
    assert [type(m) for m in model.modules()] == kinds

    def gradient(state=None):
        state and handle.load_state_dict(state)
        model.zero_grad()
        model(runs.batch(0)).backward()
        grads = (p.grad for p in model.parameters() if p.grad is not None)
        return torch.cat([getattr(grad, "_local_tensor", grad).flatten() for grad in grads])

    gradient()
    saved, second = handle.state_dict(), gradient()
    assert not torch.equal(gradient(), second)
    assert_equal(gradient(saved), second)
    assert torch.equal(torch.get_rng_state(), generator)
    handle.load_state_dict({"version": 1, "draws": 12})  # Format 1, which must always load.
    with pytest.raises(ValueError, match="format 1"):
        handle.load_state_dict({"version": 3})


@each_wrapper
def test_it_changes_nothing_else_and_stochastic_rounding_resumes(ranks, wrapper):
    ranks(2).run(_changes_nothing_else, wrapper)


def _one_kind_of_traffic(wrapper):
    _strict()
    stock = wrapped(runs.gpt(), wrapper)
    msamp.enable(model := wrapped(runs.gpt(), wrapper), weights=False)
    assert_equal(evaluate(model), evaluate(stock))
    runs.update(model)
    assert rounded_kinds() == {"fsdp_gradients"}
    msamp.enable(model := wrapped(runs.lossless_gpt(), wrapper), gradients=False)
    update, traffic = runs.update(model)
    assert list(traffic) == ["fsdp_weights"]
    assert runs.share_sent(traffic, "fsdp_weights") < 0.6
    assert_equal(update, runs.update(wrapped(runs.lossless_gpt(), wrapper))[0])


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_gradients_and_weights_are_switched_apart(ranks, wrapper):
    ranks(2).run(_one_kind_of_traffic, wrapper)


def _with_a_rounded_root(wrapper):
    """The root stays gathered after an evaluation, so it gets FP8Linear weights too."""
    model = FsdpReplacer.replace(runs.gpt(), gemm=False)
    return wrapped(model, wrapper, **{} if wrapper == "ddp" else {"units": nn.LayerNorm})


def _disabled(wrapper):
    stock = _with_a_rounded_root(wrapper)
    handle = msamp.enable(model := _with_a_rounded_root(wrapper))
    model(runs.batch(1)).backward()
    model.zero_grad()
    evaluate(model)
    handle.disable()
    handle.disable()
    assert_equal(evaluate(model), evaluate(stock))
    for _ in range(2):
        assert_equal(runs.update(model), runs.update(stock))
    assert not msamp.decisions(model)
    assert [len(m._forward_pre_hooks) for m in model.modules()] == [
        len(m._forward_pre_hooks) for m in stock.modules()
    ]
    msamp.enable(model)
    runs.update(model)
    assert rounded_kinds() == kinds_of(wrapper)


@each_wrapper
def test_disable_restores_stock_to_the_bit(ranks, wrapper):
    ranks(3).run(_disabled, wrapper)


def _in_an_exact_block(wrapper):
    stock = _with_a_rounded_root(wrapper)
    model, other = (_with_a_rounded_root(wrapper) for _ in range(2))
    msamp.enable(model), msamp.enable(other)
    rounded = evaluate(model)
    with msamp.exact(model):
        with msamp.exact(model):
            pass
        assert_equal(evaluate(model), evaluate(stock))
        assert_equal(evaluate(other), rounded)
    assert_equal(evaluate(model), rounded)
    assert (rounded != evaluate(stock)) == (wrapper != "ddp")
    with msamp.exact(model):
        assert runs.worst_error(runs.update(model)[0], runs.update(stock)[0]) < 1e-5
        assert not rounded_kinds()
    runs.update(model)
    assert rounded_kinds() == kinds_of(wrapper)


@each_wrapper
def test_exact_rounds_nothing_of_its_model_and_only_inside_the_block(ranks, wrapper):
    ranks(2).run(_in_an_exact_block, wrapper)


class _Mapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.group = msamp.distributed.FP8Group(None)

    def forward(self, x):
        x = mappings.copy_to_model_parallel_region(x, dist.group.WORLD, recipe=msamp.Recipe())
        return mappings.reduce_from_model_parallel_region(x, self.group)


def _exact_mappings():
    x, ours, other = normal(64, 64, seed=dist.get_rank()), _Mapped(), _Mapped()
    dist.all_reduce(expected := x.clone())

    def errors(model):
        output = model(leaf := x.clone().requires_grad_())
        output.backward(x)
        dist.all_reduce(summed := x.clone(), group=model.group)
        return [error(each, expected) for each in (output.detach(), leaf.grad, summed)]

    with msamp.exact(ours):
        assert errors(ours) == [0, 0, 0]
        assert min(errors(other)) > 0.01
    assert min(errors(ours)) > 0.01


def test_exact_covers_the_activations_of_its_model_and_of_no_other(ranks):
    ranks(2).run(_exact_mappings)


def _hooked(model):
    (ddp := DistributedDataParallel(model)).register_comm_hook(None, allreduce_hook)
    return ddp


def _warnings(wrap, options, environment):
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("always")
        for name, value in environment.items():
            patch.setenv(name, value)
        msamp.enable(model := runs.gpt(depth=1), **options)
        model = wrapped(model, wrap) if isinstance(wrap, str) else wrap(model)
        for step in range(3):
            model(runs.batch(step)).backward()
    return [str(w.message) for w in caught if "msamp" in str(w.message)]


@pytest.mark.parametrize(
    ("wrap", "options", "environment", "reason"),
    [
        (nn.Sequential, {}, {}, "outside DistributedDataParallel and FSDP"),
        (_hooked, {}, {}, "allreduce_hook"),
        ("ddp", {"gradients": False}, {}, "gradients=False"),
        ("fsdp2", {"gradients": False, "weights": False}, {}, "weights=False"),
        ("fsdp1", {"exclude": "*"}, {}, "excluded"),
        ("ddp", {"recipe": runs.EXACT}, {}, "below min_numel"),
        *((wrapper, {}, {"MSAMP_COMPRESS": "0"}, "MSAMP_COMPRESS=0") for wrapper in WRAPPERS),
    ],
)
def test_training_with_nothing_compressed_is_one_warning(ranks, wrap, options, environment, reason):
    for (message,) in ranks(2).run(_warnings, wrap, options, environment):
        assert reason in message


def _alone():
    _strict()
    for wrap in (lambda model: model, DistributedDataParallel, fully_shard):
        handle = msamp.enable(model := wrap(runs.gpt(depth=1)))
        with msamp.exact(model):
            evaluate(model)
        assert_equal(runs.update(model), runs.update(wrap(runs.gpt(depth=1))))
        handle.disable()


def test_on_one_process_it_does_nothing(ranks):
    ranks(1).run(_alone)
    msamp.enable(model := nn.Linear(64, 64))
    model(normal(2, 64)).sum().backward()
    assert not msamp.decisions(model)


def _freed():
    gc.disable()
    try:
        msamp.enable(model := nn.Linear(64, 64))
        (ddp := DistributedDataParallel(model))(normal(2, 64)).sum().backward()
        known = weakref.ref(model)
        del model, ddp
        assert known() is None
    finally:
        gc.enable()


def test_a_deleted_model_is_freed_at_once(ranks):
    ranks(2).run(_freed)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("gpt2", {}, "torch.nn.Module"),
        (nn.Linear(2, 2), {"recipe": "int8"}, "Recipe"),
        (nn.Linear(2, 2), {"weights": "false"}, "weights must be True or False"),
        (nn.Linear(2, 2), {"exclude": ["wieght"]}, "exclude has 'wieght'"),
        (nn.Linear(2, 2), {"exclude": [1]}, "exclude expects"),
    ],
)
def test_bad_input_is_refused_with_its_cause(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        msamp.enable(model, **options)
