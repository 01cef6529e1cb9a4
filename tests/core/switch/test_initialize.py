"""msamp.initialize, alone and with DistributedDataParallel."""

import warnings

import pytest
import torch
import torch.distributed as dist
from checks import TWO_ROUNDINGS, assert_replicated, assert_same_bits, error, normal
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import msamp
import msamp.fsdp
from msamp.nn import FP8Linear
from msamp.optim import LBAdam, LBAdamW


def _model(width=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def _backward(model, seed=0, width=64):
    model.zero_grad()
    model(normal(16, width, seed=seed)).square().mean().backward()


def test_o1_leaves_the_weights_and_the_optimizer():
    model = _model()
    model[2] = nn.Linear(64, 10)
    optimizer = torch.optim.SGD(model.parameters())
    assert msamp.initialize(model, optimizer, gemm=True) == (model, optimizer)
    assert (type(model[0]), model[0].gemm, type(model[2])) == (FP8Linear, True, nn.Linear)
    assert model[0].weight.dtype == torch.float32
    assert type(optimizer) is torch.optim.SGD
    assert msamp.initialize(model, opt_level="o2") == (model, None)
    assert model[0].weight.dtype == torch.float32
    msamp.initialize(model, opt_level="O2", keep_dtype=False)
    assert model[0].weight.dtype == torch.bfloat16


@pytest.mark.parametrize(("options", "expected"), [({}, 11), ({"keep_dtype": False}, 7)])
def test_o2_takes_11_bytes_a_parameter_or_7_with_bfloat16_weights(options, expected):
    model = _model(256)
    optimizer = torch.optim.AdamW(model.parameters())
    msamp.initialize(model, optimizer, "O2", **options)
    _backward(model, width=256)
    optimizer.step()
    state = torch.utils._pytree.tree_leaves(list(optimizer.state.values()))
    tensors = [*state, *model.parameters(), *(p.grad for p in model.parameters())]
    nbytes = sum(tensor.nbytes for tensor in tensors)
    assert 0.06 < nbytes / sum(p.numel() for p in model.parameters()) - expected < 0.1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("stock", "ours"), [(torch.optim.Adam, LBAdam), (torch.optim.AdamW, LBAdamW)]
)
def test_o2_keeps_groups_state_hooks_and_the_scheduler(stock, ours):
    def start():
        model = _model()
        groups = [
            {"params": model[0].parameters(), "lr": 0.02, "betas": (0.8, 0.9), "label": "body"},
            {"params": model[2].parameters(), "weight_decay": 0.0, "eps": 1e-6},
        ]
        optimizer = stock(groups, lr=0.01, weight_decay=0.001)
        _backward(model)
        optimizer.step()
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    (exact, exact_optimizer, exact_scheduler), (model, optimizer, scheduler) = start(), start()
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    model, optimizer = msamp.initialize(model, optimizer, "O2")
    assert type(optimizer) is ours
    optimizer.load_state_dict(optimizer.state_dict())  # This makes new groups.
    before = exact[0].bias.detach().clone()
    for seed in (1, 2):
        for run in ((exact, exact_optimizer, exact_scheduler), (model, optimizer, scheduler)):
            _backward(run[0], seed)
            run[1].step()
            run[2].step()
    groups = optimizer.stock_state_dict()["param_groups"]
    assert groups == exact_optimizer.state_dict()["param_groups"]
    assert groups[0]["lr"] == 0.005
    assert optimizer.state[model[0].weight]["step"] == 3
    assert error(model[0].bias - before, exact[0].bias - before) < 0.1
    assert steps == [1, 1]


def test_grad_scaler_drives_a_converted_fused_adam():
    model = _model()
    model, optimizer = msamp.initialize(
        model, torch.optim.Adam(model.parameters(), fused=True), "O2"
    )
    scaler, before = torch.amp.GradScaler("cpu"), model[0].weight.detach().clone()
    for size in (torch.inf, 1.0):
        assert_same_bits(model[0].weight, before)
        optimizer.zero_grad()
        scaler.scale(model(normal(4, 64)).mean() * size).backward()
        scaler.step(optimizer)
        scaler.update()
    assert not torch.equal(model[0].weight, before)
    assert optimizer.get_moment(model[2].bias, "exp_avg")[0].item() == pytest.approx(
        0.1 / 64, rel=0.13
    )


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (torch.optim.Adam, {"opt_level": "O3"}, "DeepSpeed.*FSDP"),
        (torch.optim.Adam, {"opt_level": "02"}, "letter O"),
        (torch.optim.Adam, {"gemm": 1}, "gemm must be"),
        (torch.optim.SGD, {}, "but got SGD"),
        (
            lambda parameters: torch.optim.Adam(parameters, differentiable=True),
            {},
            "differentiable",
        ),
        (lambda parameters: "O2", {}, "Sequential and str"),
    ],
)
def test_a_refusal_changes_nothing(make, options, message):
    model = _model()
    optimizer = make(model.parameters())
    with pytest.raises((TypeError, ValueError), match=message):
        msamp.initialize(model, optimizer, **{"opt_level": "O2"} | options)
    assert (type(model[0]), model[0].weight.dtype) == (nn.Linear, torch.float32)
    assert not isinstance(optimizer, LBAdam)


def test_use_te_leaves_what_is_inside_transformer_engines_modules():
    theirs = type("Block", (nn.Sequential,), {"__module__": "transformer_engine.pytorch"})
    model = nn.Sequential(theirs(nn.Linear(4, 4)), _model())
    msamp.initialize(model, opt_level="O2", use_te=True)
    assert (type(model[0][0]), model[0][0].weight.dtype) == (nn.Linear, torch.float32)
    assert isinstance(model[1][0], FP8Linear)


def test_o2_leaves_the_weights_of_another_optimizer_in_their_dtype():
    model = _model()
    msamp.initialize(model, torch.optim.AdamW(model[2].parameters()), "O2", keep_dtype=False)
    assert isinstance(model[0], FP8Linear)
    assert (model[0].weight.dtype, model[2].weight.dtype) == (torch.float32, torch.bfloat16)


def _train_under_ddp(order, level, options):
    warnings.filterwarnings("error", "msamp")
    model = _model()
    optimizer = torch.optim.AdamW(model.parameters())
    if order == "ddp first":
        ddp, _ = msamp.initialize(DistributedDataParallel(model, **options), optimizer, level)
    elif order == "ddp first, unseen":
        ddp = DistributedDataParallel(model, **options)
        msamp.initialize(model, optimizer, level)
    else:
        msamp.initialize(model, optimizer, level)
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        ddp = DistributedDataParallel(compiled if order == "compiled" else model, **options)
    for step in range(3):
        local = msamp.nn.LinearReplacer.replace(_model(), msamp.Dtypes.kbfloat16)
        local.load_state_dict(model.state_dict())
        for each in (ddp, local):
            _backward(each, seed=10 * step + dist.get_rank())
        mean = local[0].weight.grad.float() / dist.get_world_size()
        dist.all_reduce(mean)
        assert 0.01 < error(model[0].weight.grad, mean) < TWO_ROUNDINGS
        optimizer.step()
    for parameter in model.parameters():
        assert_replicated(parameter)
    return msamp.stats()["ddp"]


@pytest.mark.parametrize(
    ("order", "level", "options"),
    [
        ("ddp first", "O1", {}),
        ("ddp first", "O2", {}),
        ("ddp first", "O2", {"static_graph": True, "gradient_as_bucket_view": True}),
        ("ddp first, unseen", "O2", {}),
        ("ddp last", "O1", {}),
        ("ddp last", "O2", {}),
        ("compiled", "O2", {}),
    ],
    ids=str,
)
def test_ddp_exchanges_fp8_whichever_comes_first(ranks, order, level, options):
    for stats in ranks(2).run(_train_under_ddp, order, level, options):
        assert stats["bytes_sent"] < 0.6 * stats["bytes_if_exact"]


def _warnings_with(hook, wrap_first):
    model = _model()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not wrap_first:
            msamp.initialize(model, opt_level="O2")
        if hook is not None:
            model = DistributedDataParallel(model)
            state = msamp.ddp.FP8HookState() if hook is msamp.ddp.fp8_compress_hook else None
            model.register_comm_hook(state, hook)
        if wrap_first:
            msamp.initialize(model, opt_level="O2")
        _backward(model)
    return [str(w.message) for w in caught if "msamp" in str(w.message)], "ddp" in msamp.stats()


@pytest.mark.parametrize("wrap_first", [True, False])
def test_the_users_hook_stays_and_no_fp8_exchange_is_a_warning(ranks, wrap_first):
    assert ranks(2).run(_warnings_with, msamp.ddp.fp8_compress_hook, wrap_first)[0] == ([], True)
    for hook, reason in ((allreduce_hook, "allreduce_hook"), (None, "outside")):
        [message], used_fp8 = ranks(2).run(_warnings_with, hook, wrap_first)[0]
        assert reason in message
        assert "register_comm_hook(msamp.ddp.FP8HookState()" in message
        assert not used_fp8


class _CallsForward(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner.forward(x)


def _unseen_wrapper():
    model, _ = msamp.initialize(_model())
    warnings.filterwarnings("error", "msamp")
    _backward(DistributedDataParallel(_CallsForward(model)))
    assert "ddp" in msamp.stats()
    model, _ = msamp.initialize(_model())
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    msamp.fsdp.enable_fp8(torch.distributed.fsdp.fully_shard(model, mesh=mesh))
    _backward(model)
    assert "fsdp_gradients" in msamp.stats()


def test_a_wrapper_that_skips_the_hooks_and_fsdp_compress_without_a_warning(ranks):
    ranks(2).run(_unseen_wrapper)
