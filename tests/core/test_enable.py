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
from checks import TWO_ROUNDINGS, assert_replicated, error, normal
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp.fsdp import FP8FullyShardedDataParallel, FsdpReplacer, enable_fp8

WRAPPERS = ["ddp", "fsdp1", "fsdp2"]
each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def _wrap(model, wrapper, **options):
    if wrapper == "ddp":
        return DistributedDataParallel(model, **options)
    if wrapper == "hsdp":
        options["mesh"] = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard"))
    return runs.shard(model, 1 if wrapper == "fsdp1" else 2, None, **options)


def _strict():
    warnings.filterwarnings("error", "msamp")


def _assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def _evaluate(model):
    with torch.no_grad():
        return model(runs.batch(7))


def _rounded():
    return {
        kind for kind, sent in msamp.stats().items() if sent["bytes_sent"] < sent["bytes_if_exact"]
    }


def _kinds(wrapper):
    replicas = {"fsdp_replicas"} if wrapper == "hsdp" else set()
    return {"ddp"} if wrapper == "ddp" else {"fsdp_weights", "fsdp_gradients"} | replicas


class _Adapter(nn.Module):
    """As PEFT's wrappers do, it calls `forward`, and so skips the model's hooks."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner.forward(tokens)


def _in_any_order(wrapper):
    _strict()
    stock = runs.update(_wrap(runs.gpt(), wrapper))[0]
    msamp.enable(model := _wrap(runs.gpt(), wrapper))
    expected = runs.update(model)[0]
    assert _rounded() == _kinds(wrapper)
    assert 0.01 < runs.worst_error(expected, stock) < runs.UPDATE_BOUND

    def before(model):
        msamp.enable(model)
        return _wrap(model, wrapper)

    def on_the_inner_module(model):
        wrapped = _wrap(model, wrapper)
        msamp.enable(model)
        return wrapped

    def after_an_evaluation(model):
        _evaluate(model := _wrap(model, wrapper))
        msamp.enable(model)
        return model

    def before_a_bare_evaluation(model):
        msamp.enable(model)
        _evaluate(model)
        return _wrap(model, wrapper)

    def twice(model):
        msamp.enable(model, msamp.Recipe("e2m1"), exclude="up")
        _evaluate(model := _wrap(model, wrapper))
        msamp.enable(model)
        msamp.enable(model)
        return model

    def on_what_is_copied(model):
        msamp.enable(model)
        torch.save(copy.deepcopy(model), saved := io.BytesIO())
        return _wrap(torch.load(io.BytesIO(saved.getvalue()), weights_only=False), wrapper)

    for order in (
        before,
        on_the_inner_module,
        after_an_evaluation,
        before_a_bare_evaluation,
        twice,
        on_what_is_copied,
    ):
        print(order.__name__)
        _assert_equal(runs.update(order(runs.gpt()))[0], expected)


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
                outer = around(_wrap(model, wrapper))
            else:
                outer = _wrap(around(model), wrapper)
            late and msamp.enable(model)
            msamp.reset_stats()
            outer(runs.batch(0)).backward()
            assert _rounded() == _kinds(wrapper), (around, late)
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

    _assert_equal(loss(True), loss(False))


def test_a_root_that_fsdp2_has_just_gathered_is_rounded_from_the_first_forward(ranks):
    ranks(2).run(_root_with_linear_weights)


class _Stepper(nn.Module):
    def training_step(self, tokens):
        return self.gpt(tokens)


def _never_called():
    _strict()
    msamp.enable(module := _Stepper())
    module.gpt = _wrap(runs.gpt(), "fsdp2")
    module.training_step(runs.batch(0)).backward()
    assert _rounded() == _kinds("fsdp2")


def test_a_module_whose_forward_is_never_called_is_found_by_its_children(ranks):
    ranks(2).run(_never_called)


def _changes_nothing_else(wrapper):
    model = _wrap(runs.gpt(), wrapper)
    kinds, before = [type(m) for m in model.modules()], runs.masters(model)
    handle = msamp.enable(model, msamp.Recipe(rounding="stochastic"))
    generator = torch.get_rng_state()
    _assert_equal(runs.masters(model), before)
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
    _assert_equal(gradient(saved), second)
    assert torch.equal(torch.get_rng_state(), generator)
    handle.load_state_dict({"version": 1, "draws": 12})  # Format 1, which must always load.
    with pytest.raises(ValueError, match="format 1"):
        handle.load_state_dict({"version": 2})


@each_wrapper
def test_it_changes_nothing_else_and_stochastic_rounding_resumes(ranks, wrapper):
    ranks(2).run(_changes_nothing_else, wrapper)


def _one_kind_of_traffic(wrapper):
    _strict()
    stock = _wrap(runs.gpt(), wrapper)
    msamp.enable(model := _wrap(runs.gpt(), wrapper), weights=False)
    _assert_equal(_evaluate(model), _evaluate(stock))
    runs.update(model)
    assert _rounded() == {"fsdp_gradients"}
    msamp.enable(model := _wrap(runs.lossless_gpt(), wrapper), gradients=False)
    update, traffic = runs.update(model)
    assert list(traffic) == ["fsdp_weights"]
    assert runs.share_sent(traffic, "fsdp_weights") < 0.6
    _assert_equal(update, runs.update(_wrap(runs.lossless_gpt(), wrapper))[0])


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_gradients_and_weights_are_switched_apart(ranks, wrapper):
    ranks(2).run(_one_kind_of_traffic, wrapper)


def _with_a_rounded_root(wrapper):
    """The root stays gathered after an evaluation, so it gets FP8Linear weights too."""
    model = FsdpReplacer.replace(runs.gpt(), gemm=False)
    return _wrap(model, wrapper, **{} if wrapper == "ddp" else {"units": nn.LayerNorm})


def _disabled(wrapper):
    stock = _with_a_rounded_root(wrapper)
    handle = msamp.enable(model := _with_a_rounded_root(wrapper))
    model(runs.batch(1)).backward()
    model.zero_grad()
    _evaluate(model)
    handle.disable()
    handle.disable()
    _assert_equal(_evaluate(model), _evaluate(stock))
    for _ in range(2):
        _assert_equal(runs.update(model), runs.update(stock))
    assert not msamp.decisions(model)
    assert [len(m._forward_pre_hooks) for m in model.modules()] == [
        len(m._forward_pre_hooks) for m in stock.modules()
    ]
    msamp.enable(model)
    runs.update(model)
    assert _rounded() == _kinds(wrapper)


@each_wrapper
def test_disable_restores_stock_to_the_bit(ranks, wrapper):
    ranks(3).run(_disabled, wrapper)


def _in_an_exact_block(wrapper):
    stock = _with_a_rounded_root(wrapper)
    model, other = (_with_a_rounded_root(wrapper) for _ in range(2))
    msamp.enable(model), msamp.enable(other)
    rounded = _evaluate(model)
    with msamp.exact(model):
        with msamp.exact(model):
            pass
        _assert_equal(_evaluate(model), _evaluate(stock))
        _assert_equal(_evaluate(other), rounded)
    _assert_equal(_evaluate(model), rounded)
    assert (rounded != _evaluate(stock)) == (wrapper != "ddp")
    with msamp.exact(model):
        assert runs.worst_error(runs.update(model)[0], runs.update(stock)[0]) < 1e-5
        assert not _rounded()
    runs.update(model)
    assert _rounded() == _kinds(wrapper)


@each_wrapper
def test_exact_rounds_nothing_of_its_model_and_only_inside_the_block(ranks, wrapper):
    ranks(2).run(_in_an_exact_block, wrapper)


def _exact_mappings():
    x, mappings = normal(64, 64, seed=dist.get_rank()), msamp.distributed.mappings
    world, recipe = dist.group.WORLD, msamp.Recipe()
    dist.all_reduce(expected := x.clone())
    with msamp.exact(nn.Identity()):
        _assert_equal(mappings.reduce_from_model_parallel_region(x, world, recipe=recipe), expected)
        dist.all_reduce(y := x.clone(), group=msamp.distributed.FP8Group(None))
        _assert_equal(y, expected)
    assert (
        error(mappings.reduce_from_model_parallel_region(x, world, recipe=recipe), expected) > 0.01
    )


def test_exact_covers_the_calls_that_know_no_model(ranks):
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
        model = _wrap(model, wrap) if isinstance(wrap, str) else wrap(model)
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
            _evaluate(model)
        _assert_equal(runs.update(model), runs.update(wrap(runs.gpt(depth=1))))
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


def _initialize_then_fsdp(wrapper):
    model, _ = msamp.initialize(runs.gpt())
    model = _wrap(model, wrapper)
    _assert_equal(_evaluate(model), _evaluate(_wrap(runs.gpt(), wrapper)))
    runs.update(model)
    assert _rounded() == {"fsdp_gradients"}

    model, _ = msamp.initialize(runs.gpt())
    if wrapper == "fsdp1":
        model = FP8FullyShardedDataParallel(model, device_id=runs.DEVICE)
    else:
        _evaluate(model := _wrap(model, wrapper))
        enable_fp8(enable_fp8(model))
    runs.update(msamp.initialize(model)[0])
    assert _rounded() == _kinds(wrapper)

    model, _ = msamp.initialize(runs.gpt(), opt_level="O2")
    with pytest.warns(UserWarning, match="FSDP needs one dtype.*keep_dtype=True"):
        model = _wrap(model, wrapper)
    update = runs.update(model)[0]
    assert runs.worst_error(update, runs.update(_wrap(runs.gpt(), wrapper))[0]) < runs.UPDATE_BOUND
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
            assert _rounded() == {"ddp"}
            assert msamp.stats()["ddp"]["exact"]["excluded"] == 64 * 64
            assert_replicated(copied.module[1].weight.grad)
    ddp = DistributedDataParallel(nn.Linear(64, 64))
    ddp.register_comm_hook(msamp.ddp.FP8HookState(), msamp.ddp.fp8_compress_hook)
    with pytest.warns(UserWarning, match="loses its communication hook"):
        msamp.enable(copied := copy.deepcopy(ddp))
    msamp.reset_stats()
    copied(normal(2, 64)).sum().backward()
    assert _rounded() == {"ddp"}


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


def _group_in_a_mesh():
    group = msamp.distributed.FP8Group(None)
    with pytest.raises(TypeError, match=r"ColwiseParallel.*msamp\.distributed\.tensor_parallel"):
        DeviceMesh.from_group(group, "cpu")
    assert group.group_name == dist.group.WORLD.group_name


def test_an_fp8_group_in_a_device_mesh_is_refused(ranks):
    ranks(2).run(_group_in_a_mesh)
