"""O2 converts the optimizer, and ordinary code that touches the weights goes on working."""

import copy
from pathlib import Path

import pytest
import torch
from checks import assert_same_bits, error, normal
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import msamp
from msamp.optim import LBAdam, LBAdamW

pytestmark = pytest.mark.filterwarnings("error:msamp")


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))


def backward(model, seed=0):
    model(normal(4, 16, seed=seed)).square().mean().backward()


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))


TOKENS = torch.arange(32).view(4, 8)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_stock_optimizer_made_later_takes_stocks_step(kind):
    models = msamp.initialize(mlp(), opt_level="O2")[0], mlp()
    for model in models:
        backward(model)
        kind(model.parameters(), lr=1e-5).step()
    assert_same_bits(models[0][0].weight, models[1][0].weight)


def test_a_model_that_release_0_2_pickled_at_o2_loads_and_runs():
    model = torch.load(Path(__file__).parents[2] / "fixtures/o2_model_0.2.0.pt", weights_only=False)
    assert model[0].weight.dtype == torch.bfloat16
    assert error(copy.deepcopy(model)(normal(4, 16)), mlp()(normal(4, 16))) < 0.01


def _trained(folder, level=None, **options):
    from transformers import Trainer, TrainingArguments

    model = llama()
    if level:
        msamp.initialize(model, opt_level=level)
    arguments = TrainingArguments(
        folder, use_cpu=True, max_steps=20, learning_rate=1e-5, save_strategy="no", report_to=[]
    )
    before, rows = (
        model(TOKENS, labels=TOKENS).loss,
        [{"input_ids": x, "labels": x} for x in TOKENS],
    )
    Trainer(model, arguments, train_dataset=rows, **options).train()
    return (before - model(TOKENS, labels=TOKENS).loss).item()


def test_trainer_makes_stocks_progress_with_either_optimizer(tmp_path):
    stock = _trained(tmp_path)
    for options in ({}, {"optimizer_cls_and_kwargs": (LBAdamW, {"lr": 1e-5})}):
        assert _trained(tmp_path, "O2", **options) == pytest.approx(stock, rel=0.1)


def test_a_trainer_checkpoint_has_a_way_back_to_stock_adamw(tmp_path):
    from transformers import Trainer, TrainingArguments

    def trained(resume=None, **options):
        arguments = TrainingArguments(
            tmp_path, use_cpu=True, max_steps=6, learning_rate=1e-3, save_steps=3, report_to=[]
        )
        rows, model = [{"input_ids": x, "labels": x} for x in TOKENS], llama()
        Trainer(model, arguments, train_dataset=rows, **options).train(resume)
        return model.lm_head.weight - llama().lm_head.weight

    low_bit = trained(optimizer_cls_and_kwargs=(LBAdamW, {"lr": 1e-3}))
    file = tmp_path / "checkpoint-3/optimizer.pt"
    torch.save(msamp.optim.stock_state_dict(torch.load(file)), file)
    assert 0 < error(trained(str(file.parent)), low_bit) < 0.05


def test_a_weight_average_follows():
    model = mlp()
    _, optimizer = msamp.initialize(model, torch.optim.Adam(model.parameters()), "O2")
    assert type(optimizer) is LBAdam
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    average.update_parameters(model)
    start = model[0].weight.detach().clone()
    model[0].weight.data *= 1.1
    for _ in range(100):
        average.update_parameters(model)
    assert error(average.module[0].weight - start, start * 0.1 * (1 - 0.999**100)) < 0.01


def _resize(model):
    model.resize_token_embeddings(80, mean_resizing=False)


def _replace(model):
    model.lm_head = nn.Linear(32, 64, bias=False)


def _tie(model):
    model.lm_head.weight = model.model.embed_tokens.weight
    model.config.tie_word_embeddings = True


@pytest.mark.parametrize("change", [_resize, _replace, _tie])
def test_a_layer_changed_afterwards_trains_saves_and_loads(change, tmp_path):
    model, _ = msamp.initialize(llama(), opt_level="O2")
    change(model)
    optimizer, before = LBAdamW(model.parameters(), 0.01), model.lm_head.weight.clone()
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    assert error(model.lm_head.weight, before) > 0.01
    model.save_pretrained(tmp_path)
    again, _ = msamp.initialize(llama(), opt_level="O2")
    change(again)
    again.load_state_dict(model.state_dict())
    for loaded in (again, type(model).from_pretrained(tmp_path)):
        assert error(loaded(TOKENS).logits, model(TOKENS).logits) < 1e-6


def _scaled_step():
    model = mlp()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.GradScaler("cpu", 1024.0)
    msamp.initialize(model, optimizer, "O2")
    with torch.autocast("cpu", torch.float16):
        loss = model(normal(4, 16)).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    return optimizer.get_moment(model[0].weight, "exp_avg")


def test_a_grad_scaler_works():
    backward(exact := mlp())
    assert error(_scaled_step(), 0.1 * exact[0].weight.grad) < 0.08


def test_a_list_of_optimizers_is_converted_and_only_adams_weights_are_narrowed():
    model = mlp()
    muon = torch.optim.Muon([model[0].weight])
    adam = torch.optim.AdamW([p for p in model.parameters() if p is not model[0].weight])
    assert msamp.initialize(model, given := [muon, adam], "O2", keep_dtype=False)[1] is given
    assert (type(muon), type(adam)) == (msamp.optim.LBMuon, LBAdamW)
    assert (model[0].weight.dtype, model[2].weight.dtype) == (torch.float32, torch.bfloat16)
    backward(model)
    muon.step(), adam.step()


def _by_accelerate(model, optimizer):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(model, optimizer)


def _by_fabric(model, optimizer):
    from lightning.fabric import Fabric

    return Fabric(accelerator="cpu").setup(model, optimizer)


@pytest.mark.parametrize("wrap", [_by_accelerate, _by_fabric])
def test_a_wrapped_optimizer_is_converted_inside_its_wrapper(wrap):
    def trained(wrap):
        model = mlp()
        wrapped, optimizer = wrap(model, torch.optim.AdamW(model.parameters()))
        assert msamp.initialize(wrapped, optimizer, "O2")[1] is optimizer
        for seed in range(3):
            backward(model, seed)
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return model[0].weight

    assert_same_bits(trained(wrap), trained(lambda *both: both))


def test_lightnings_optimizer_is_converted_in_a_running_trainer():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_start(self):
            assert isinstance(msamp.initialize(self, self.optimizers(), "O2")[1], LBAdamW)

        def training_step(self, batch):
            return self.net(batch).square().mean()

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer, module = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet), Module()
    trainer.fit(module, torch.utils.data.DataLoader(normal(3, 16)))
    state = trainer.optimizers[0].state[module.net[0].weight]
    assert (state["step"], state["exp_avg_codes"].dtype) == (3, torch.uint8)
    assert error(module.net[0].weight, mlp()[0].weight) > 0.005
