"""FP8Linear's arithmetic, and LinearReplacer."""

import copy
import functools
import logging
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from checks import assert_same_bits, error, largest, normal
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import msamp
from msamp import Dtypes
from msamp.nn import FP8Linear, LinearReplacer, _auto, clip_grad_norm_


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def _pass(layer, x, run=None):
    """The output, and the gradients of the input, weight and bias."""
    x = x.clone().requires_grad_()
    output = (layer if run is None else run)(x)
    grad = normal(*output.shape, seed=1, dtype=output.dtype)
    return output, *torch.autograd.grad(output, [x, layer.weight, layer.bias], grad)


def _by_rows(matrix, dtype):
    scales = F.pad(matrix.abs(), (0, 1)).amax(dim=1, keepdim=True) / torch.finfo(dtype).max
    return (matrix / scales).to(dtype).float(), scales


def _converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, FP8Linear)]


def _mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))


@pytest.mark.parametrize(
    ("batch", "inputs", "outputs"),
    [((32,), 64, 48), ((3,), 768, 2), ((2, 5), 17, 33), ((), 5, 1), ((0,), 768, 2), ((4, 0), 3, 5)],
)
def test_operands_are_rounded_to_e4m3_and_gradients_to_e5m2(batch, inputs, outputs):
    layer, x = FP8Linear(inputs, outputs, gemm=True), normal(*batch, inputs)
    grad = normal(*batch, outputs, seed=1).reshape(-1, outputs)
    weight8 = msamp.cast(layer.weight, Dtypes.kfloat8_e4m3).float()
    codes, scales = _by_rows(x.view(-1, inputs), torch.float8_e4m3fn)
    expected = (
        F.linear(codes * scales, weight8, layer.bias).view(*batch, outputs),
        (torch.mul(*_by_rows(grad, torch.float8_e5m2)) @ weight8).view(x.shape),
        torch.mul(*_by_rows((grad * scales).t(), torch.float8_e5m2)) @ codes,
        grad.sum(dim=0),
    )
    torch.testing.assert_close(_pass(layer, x), expected)


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_the_error_is_bounded_at_any_scale(size):
    exact = nn.Linear(128, 96)
    exact.bias.data.zero_()
    layer, x = LinearReplacer.replace(copy.deepcopy(exact), gemm=True), normal(64, 128) * size
    errors = [error(*pair) for pair in zip(_pass(layer, x), _pass(exact, x), strict=True)]
    assert 0.01 < errors[0] < 0.045
    assert largest(errors[1:3]) < 0.07


@pytest.mark.parametrize("factor", [1.0, 1e6, 0.0, torch.nan])
def test_a_row_depends_on_no_other_row(factor):
    layer, x = FP8Linear(64, 48, gemm=True), normal(32, 64)
    other = torch.cat([x[:5], normal(27, 64, seed=3) * factor])
    for got, expected in zip(_pass(layer, other)[:2], _pass(layer, x)[:2], strict=True):
        assert_same_bits(got[:5], expected[:5])


def test_later_tokens_do_not_change_earlier_logits():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=96, n_embd=64, n_layer=2, n_head=2)).eval()
    tokens = torch.randint(95, (1, 32))
    exact = model(tokens).logits[0, :-1]
    logits = LinearReplacer.replace(model, gemm=True)(tokens).logits[0, :-1]
    tokens[0, -1] += 1
    assert_same_bits(model(tokens).logits[0, :-1], logits)
    assert error(logits, exact) > 0.005


@pytest.fixture
def with_fp8_matmuls(monkeypatch):
    """The CPU stands for an H100."""
    monkeypatch.setattr(_auto, "_capability", lambda device: (9, 0))
    monkeypatch.setattr(_auto, "_compiled_on", set())
    monkeypatch.setattr(
        _auto, "has_fp8_matmuls", functools.cache(_auto.has_fp8_matmuls.__wrapped__)
    )
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def test_auto_chooses_fp8_only_under_torch_compile(with_fp8_matmuls, caplog):
    layer, x = FP8Linear(32, 16), normal(8, 32)
    fp8, plain = (LinearReplacer.replace(copy.deepcopy(layer), gemm=g)(x) for g in (True, False))
    with caplog.at_level(logging.INFO, "msamp"):
        assert_same_bits(layer(x), plain)
        assert_same_bits(torch.compile(layer, backend="eager", fullgraph=True)(x), fp8)
        assert_same_bits(layer(x), plain)
    assert caplog.text.count("FP8 matmuls under torch.compile") == 1


class _Recomputed(torch.autograd.Function):
    """Checkpointing as DeepSpeed and Megatron do it. Backward is outside any compiled call."""

    @staticmethod
    def forward(ctx, layer, first_forward, x):
        ctx.layer, ctx.x, ctx.output = layer, x.detach(), first_forward(x)
        return ctx.output.clone()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            assert_same_bits(ctx.layer(ctx.x), ctx.output)
        return None, None, torch.zeros_like(ctx.x)


def test_a_recomputed_forward_chooses_as_the_first_did(with_fp8_matmuls):
    layer, x = FP8Linear(32, 16), normal(8, 32).requires_grad_()
    compiled = torch.compile(layer, backend="eager")
    for first_forward in (layer, compiled, compiled, layer, compiled):
        with torch.no_grad():
            layer(x)  # An evaluation.
        outputs = [_Recomputed.apply(layer, first_forward, x) for _ in range(2)]
        for output in outputs:
            output.sum().backward(retain_graph=True)
        outputs[0].sum().backward()
        layer.weight.detach().mul_(0.9)  # A step.


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_compiling_one_layer_does_not_change_anothers_recomputation(
    with_fp8_matmuls, use_reentrant
):
    first, second, x = FP8Linear(32, 32), FP8Linear(32, 16), normal(8, 32).requires_grad_()
    compiled = torch.compile(second, backend="eager")
    compiled(checkpoint(first, x, use_reentrant=use_reentrant)).sum().backward()
    got, x.grad = x.grad, None
    compiled(first(x)).sum().backward()
    assert_same_bits(got, x.grad)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_torchs_checkpointing_changes_no_gradient(with_fp8_matmuls, compiled, use_reentrant):
    layer, x = FP8Linear(32, 16), normal(8, 32).requires_grad_()

    def gradient(run):
        layer.zero_grad()
        (torch.compile(run, backend="aot_eager") if compiled else run)(x).sum().backward()
        return layer.weight.grad

    def block(x):
        return layer(x).square()

    expected = gradient(block)
    assert (
        error(gradient(lambda x: checkpoint(block, x, use_reentrant=use_reentrant)), expected)
        < 1e-6
    )


@pytest.mark.parametrize("gemm", ["auto", False])
def test_without_fp8_matmuls_it_is_the_ordinary_layer(gemm, caplog):
    _auto.has_fp8_matmuls.cache_clear()
    exact = nn.Linear(20, 10)
    layer = LinearReplacer.replace(copy.deepcopy(exact), gemm=gemm)
    with caplog.at_level(logging.INFO, "msamp"):
        for x in (normal(3, 20), normal(2, 3, 20)):
            torch.testing.assert_close(_pass(layer, x), _pass(exact, x), rtol=0, atol=0)
    assert caplog.text.count("ordinary matmul") == (gemm == "auto")


def test_auto_takes_fp8_matmuls_only_in_train_mode(monkeypatch):
    monkeypatch.setattr(_auto, "uses_fp8", lambda layer, device: True)
    exact, x = nn.Linear(20, 10), normal(3, 20)
    layer = LinearReplacer.replace(copy.deepcopy(exact))
    assert error(layer(x), exact(x)) > 0.01
    assert error(layer.eval()(x), exact(x)) == 0


@pytest.mark.parametrize("shape", [(2, 3, 20), (20,), (0, 20)])
def test_a_bfloat16_weight_serves_a_float32_input(shape):
    exact = nn.Linear(20, 10)
    layer = LinearReplacer.replace(copy.deepcopy(exact), Dtypes.kbfloat16)
    exact.weight.data = layer.weight.data.float()
    got, expected = _pass(layer, normal(*shape)), list(_pass(exact, normal(*shape)))
    expected[2] = expected[2].bfloat16()
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("gemm", [True, False])
@pytest.mark.parametrize("stored", [None, Dtypes.kbfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_sets_the_output_dtype(dtype, stored, gemm):
    exact = nn.Linear(64, 32)
    layer = LinearReplacer.replace(copy.deepcopy(exact), stored, gemm=gemm)
    got = _pass(layer, normal(16, 64), torch.autocast("cpu", dtype)(layer.forward))
    assert got[0].dtype == dtype
    for ours, theirs in zip(got, _pass(exact, normal(16, 64)), strict=True):
        assert error(ours, theirs) < 0.07


@pytest.mark.parametrize("gemm", [True, "auto"])
def test_it_compiles_as_one_graph(gemm):
    layer = LinearReplacer.replace(nn.Linear(20, 10), Dtypes.kbfloat16, gemm=gemm)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for x in (normal(3, 20), normal(32, 20)):
        torch.testing.assert_close(_pass(layer, x, compiled), _pass(layer, x))


@pytest.mark.parametrize(("gemm", "itemsize"), [(True, 1), (False, 4)])
def test_only_the_activation_is_saved_and_backward_frees_it(gemm, itemsize):
    layer, saved = LinearReplacer.replace(nn.Linear(64, 48), Dtypes.kbfloat16, gemm=gemm), []

    def pack(tensor):
        if tensor is not layer.weight and tensor.shape[-1] > 1:  # Not the scales.
            tensor = tensor.detach()
            saved.append((weakref.ref(tensor), tensor.nbytes))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = layer(normal(32, 64).requires_grad_()).sum()
    [(activation, nbytes)] = saved
    assert nbytes == 32 * 64 * itemsize
    assert activation() is not None
    loss.backward()
    assert activation() is None
    assert loss.grad_fn is not None


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_stays_visible_and_zeros_stay_zero(bad):
    layer, x = FP8Linear(16, 16, bias=False, gemm=True), torch.zeros(4, 16)
    assert not layer(x).any()
    x[0, 0] = bad
    assert not layer(x)[0].isfinite().any()
    layer(normal(4, 16)).backward(x)
    assert not layer.weight.grad[0].isfinite().any()


def test_a_wrong_input_is_refused():
    layer = FP8Linear(15, 4, gemm=True)
    with pytest.raises(ValueError, match=r"15 features, but got shape \(2, 14\)"):
        layer(torch.ones(2, 14))
    with pytest.raises(TypeError, match="float64"):
        layer(torch.ones(2, 15).double())


def test_ties_frozen_weights_hooks_and_keys_stay():
    model, calls = _mlp(), []
    model[1].weight = model[0].weight
    model[0].weight.requires_grad_(False)
    model[1].register_forward_hook(lambda *_: calls.append(1))
    before = dict(model.named_parameters(remove_duplicate=False))
    assert LinearReplacer.replace(model, Dtypes.kbfloat16, gemm=True) is model
    model(normal(3, 8)).sum().backward()
    assert list(model.state_dict()) == list(before)
    assert all(model.get_parameter(name) is before[name] for name in before)
    assert model[0].weight.grad is None
    assert largest(model[0].bias.grad.abs()) > 0
    assert (model[3].weight.dtype, model[3].bias.dtype) == (torch.bfloat16, torch.float32)
    assert calls == [1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["body.0", "body.1"]),
        ({"include_head": True}, ["body.0", "body.1", "body.3"]),
        ({"exclude": "0"}, ["body.1"]),
        ({"exclude": ["bo*"]}, []),
        ({"exclude": lambda name, module: name == "body.1"}, ["body.0"]),
    ],
)
def test_the_head_and_excluded_layers_are_left(options, expected):
    assert (
        _converted(LinearReplacer.replace(nn.ModuleDict({"body": _mlp()}), **options)) == expected
    )


def test_a_head_is_known_by_its_name_and_a_stack_of_blocks_has_none():
    named = nn.ModuleDict({"lm_head": nn.Linear(2, 2), "inner": nn.Linear(2, 2)})
    assert _converted(LinearReplacer.replace(named)) == ["inner"]
    assert not _converted(
        LinearReplacer.replace(nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(2, 2)))
    )
    assert len(_converted(LinearReplacer.replace(nn.ModuleList([_mlp(), _mlp()])))) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gemm": "yes"}, "gemm must be"),
        ({"weight_qtype": Dtypes.kfloat8_e4m3}, "master weights"),
        ({"weight_qtype": torch.bfloat16}, "qtype must be"),
        ({"weight_qtype": Dtypes.kbfloat16, "exclude": "lm_haed"}, "'lm_haed', which names no"),
    ],
)
def test_a_bad_option_changes_nothing(options, message):
    model = _mlp()
    with pytest.raises((TypeError, ValueError), match=message):
        LinearReplacer.replace(model, **options)
    assert not _converted(model)
    assert model[0].weight.dtype == torch.float32


def test_gpt2_with_conv1d_and_a_tied_head():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, n_positions=8)
    exact, tokens = GPT2LMHeadModel(config).eval(), torch.randint(50, (4, 8))
    model = LinearReplacer.replace(copy.deepcopy(exact), Dtypes.kbfloat16, gemm=True)
    model = pickle.loads(pickle.dumps(model))
    assert len(_converted(model)) == 4
    assert type(model.lm_head) is nn.Linear
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight.dtype == torch.float32
    for each in (model, exact):
        each(tokens, labels=tokens).loss.backward()
    for name in _converted(model):
        got, expected = (each.get_submodule(name).weight.grad for each in (model, exact))
        assert got.dtype == torch.bfloat16
        assert 0.01 < error(got, expected) < 0.15


def test_torchs_encoder_uses_the_layers_in_inference_too():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    LinearReplacer.replace(encoder, Dtypes.kbfloat16, gemm=True).eval()
    x, padding = normal(2, 3, 16), torch.zeros(2, 3, dtype=torch.bool)
    with torch.no_grad():
        inferred = encoder(x, src_key_padding_mask=padding)
    assert error(inferred, encoder(x, src_key_padding_mask=padding)) < 1e-3


@pytest.mark.parametrize("norm_type", [2.0, torch.inf])
def test_clipping_takes_its_norms_in_float32(norm_type):
    parameters = [nn.Parameter(torch.zeros(999, dtype=d)) for d in (torch.bfloat16, torch.float32)]
    for parameter in parameters:
        parameter.grad = normal(999, dtype=parameter.dtype)

    def norm():
        return torch.cat([p.grad.float() for p in parameters]).norm(norm_type)

    before = norm()
    total = clip_grad_norm_(iter([*parameters, nn.Parameter(torch.ones(1))]), 0.5, norm_type)
    torch.testing.assert_close(total, before)
    assert norm().item() == pytest.approx(0.5, rel=0.01)
    assert_same_bits(clip_grad_norm_([], 1.0), torch.tensor(0.0))


def test_every_head_is_left_and_exclude_sees_through_wrappers():
    block = checkpoint_wrapper(nn.ModuleDict({"up": nn.Linear(8, 8), "down": nn.Linear(8, 8)}))
    heads = {"mlm_head": nn.Linear(8, 32), "nsp_head": nn.Linear(8, 2)}
    model = nn.ModuleDict({"embed": nn.Embedding(32, 8), "block": block, **heads})
    LinearReplacer.replace(model, exclude="block.up")
    assert [m for m in model.modules() if isinstance(m, FP8Linear)] == [block.down]
