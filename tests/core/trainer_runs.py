"""Trains one small Llama under each trainer. It runs on the ranks."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import msamp

STEPS, SAVED_AT, ACCUMULATED, CLIP, LR = 6, 3, 2, 0.5, 2e-3
RECIPE = msamp.Recipe(rounding="stochastic")  # It has state to save.
OPTIONS = {}


def llama(lora=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4, use_cache=False)
    model = LlamaForCausalLM(config)
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "up_proj"]))
    return model


def rows(count, seed=0):
    starts = torch.randint(64, (count, 1), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in (starts + torch.arange(16)) % 64]


TRAINING, HELD_OUT = rows(STEPS * ACCUMULATED * 4), rows(8, seed=1)


def weights_of(model):
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    full = (getattr(p, "full_tensor", p.clone)() for p in model.parameters() if p.requires_grad)
    return torch.cat([p.detach().flatten() for p in full])


@contextlib.contextmanager
def fresh_accelerate():
    """Accelerate keeps its state in the process, and takes its FSDP path only on accelerators."""
    from accelerate.state import AcceleratorState, GradientState, PartialState
    from accelerate.utils import DistributedType

    stock = AcceleratorState.__init__

    def as_on_a_gpu(state, *args, fsdp_plugin=None, **kwargs):
        stock(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "OMP_NUM_THREADS": "1"}  # Unused.
    with (
        mock.patch.dict(os.environ, address),
        mock.patch.object(AcceleratorState, "__init__", as_on_a_gpu),
    ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def arguments(folder, sharded):
    return {
        "output_dir": folder,
        "use_cpu": True,
        "ddp_backend": "gloo",
        "per_device_train_batch_size": 2,
        "report_to": [],
        "disable_tqdm": True,
        "logging_steps": 1,
    } | ({"fsdp": True, "fsdp_config": {"version": 2}} if sharded else {})


def with_trainer(folder, sharded, lora, compress, resume):
    """Each of these returns the held-out loss, the trained weights, and what a logger got last."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from msamp.integrations.transformers import FP8Callback

    logged = {}

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs=None, **kwargs):
            logged.update(logs)

    with fresh_accelerate():
        settings = TrainingArguments(
            **arguments(folder, sharded),
            max_steps=STEPS,
            gradient_accumulation_steps=ACCUMULATED,
            max_grad_norm=CLIP,
            learning_rate=LR,
            eval_strategy="steps",
            eval_steps=2,
            eval_on_start=not resume,
            save_strategy="steps" if compress and not resume else "no",
            save_steps=SAVED_AT,
            restore_callback_states_from_checkpoint=lora,
        )
        callbacks = [Logger(), *[FP8Callback(RECIPE, **OPTIONS)] * compress]
        trainer = Trainer(llama(lora), settings, None, TRAINING, HELD_OUT, callbacks=callbacks)
        trainer.train(f"{folder}/checkpoint-{SAVED_AT}" if resume else None)
        with msamp.audit() as report:
            loss = trainer.evaluate()["eval_loss"]
        assert report.as_dict()["compressed_bytes"] == 0
        weights = weights_of(trainer.model)
        trainer.model.to(torch.bfloat16)  # As before an export.
        return loss, weights, logged


def with_accelerate(folder, sharded, lora, compress, resume):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    with fresh_accelerate():
        layers = {"transformer_cls_names_to_wrap": ["LlamaDecoderLayer"]}
        options = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap", **layers}
        accelerator = Accelerator(
            cpu=True,
            gradient_accumulation_steps=ACCUMULATED,
            fsdp_plugin=FullyShardedDataParallelPlugin(**options) if sharded else None,
        )
        model = llama(lora)
        if compress:
            accelerator.register_for_checkpointing(msamp.enable(model, RECIPE))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LR)
        loader = torch.utils.data.DataLoader(TRAINING, 2)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        if resume:
            accelerator.load_state(folder)
        first = SAVED_AT * ACCUMULATED * resume
        for index, batch in enumerate(accelerator.skip_first_batches(loader, first), first + 1):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
            if index == SAVED_AT * ACCUMULATED and compress:
                accelerator.save_state(folder)
            if index % (2 * ACCUMULATED) == 0:
                with msamp.exact(model), torch.no_grad():
                    loss = model(**torch.utils.data.default_collate(HELD_OUT)).loss.item()
        return loss, weights_of(model), msamp.stats(flat=True)


def with_lightning(folder, sharded, lora, compress, resume):
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from msamp.integrations.lightning import FP8Callback

    logged = {}

    class Logger(pl.loggers.Logger):
        name = version = "test"

        def log_metrics(self, metrics, step=None):
            logged.update(metrics)

        def log_hyperparams(self, params):
            pass

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama(lora)

        def configure_model(self):
            if sharded and not hasattr(self.model, "reshard"):
                layers = (m for m in self.modules() if type(m).__name__ == "LlamaDecoderLayer")
                for unit in [*layers, self.model]:
                    fully_shard(unit, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return self.model(**batch).loss

        def validation_step(self, batch):
            with msamp.audit() as report:
                self.log("loss", self.model(**batch).loss, sync_dist=True, batch_size=4)
            assert report.as_dict()["compressed_bytes"] == 0

        def configure_gradient_clipping(self, optimizer, *args, **kwargs):
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], CLIP)

        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], LR)

    strategy = pl.strategies.ModelParallelStrategy(2, 1) if sharded else "ddp"
    saving = pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-(compress and not resume))
    with mock.patch.dict(os.environ):
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=dist.get_world_size(),
            strategy=strategy,
            plugins=[LightningEnvironment()],
            callbacks=[saving, *[FP8Callback(RECIPE, **OPTIONS)] * compress],
            logger=Logger(),
            max_epochs=2,
            accumulate_grad_batches=ACCUMULATED,
            log_every_n_steps=1,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loaders = (
            torch.utils.data.DataLoader(each, size)
            for each, size in ((TRAINING[: len(TRAINING) // 2], 2), (HELD_OUT, 4))
        )
        path = f"{folder}/epoch=0.ckpt" if resume else None
        trainer.fit(module := Module(), *loaders, ckpt_path=path)
    return trainer.callback_metrics["loss"].item(), weights_of(module), logged
