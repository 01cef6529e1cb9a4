"""A small real GPTModel with Megatron's DDP, optimizer and schedules, for use on a rank."""

import functools
import warnings

import torch
import torch.distributed as dist
from checks import assert_replicated
from devices import DEVICE, ON_GPU
from megatron_workloads import model_parallel

with warnings.catch_warnings(action="ignore"):  # It names each accelerator library that is missing.
    from megatron.core import parallel_state
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig

    import msamp_megatron

HIDDEN, VOCABULARY, SEQUENCE, BATCH = 128, 256, 32, 2
SHARDED = {"use_distributed_optimizer": True}
OVERLAPPED = SHARDED | {"overlap_grad_reduce": True, "overlap_param_gather": True}


def layout(tp=1, pp=1, **settings):
    return model_parallel(
        ON_GPU, tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp, **settings
    )


def gpt(dtype=torch.float32, seed=0, positions="learned_absolute", tied=True, **settings):
    torch.manual_seed(seed)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=HIDDEN,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        finalize_model_grads_func=finalize_model_grads,
        **settings,
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(),
        VOCABULARY,
        SEQUENCE,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=tied,
        position_embedding_type=positions,
    ).to(DEVICE, dtype)


def batch(step=0):
    """Return tokens, positions and labels. Each data-parallel rank has its own."""
    seed = 100 * step + parallel_state.get_data_parallel_rank()
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(VOCABULARY // 4, (BATCH, SEQUENCE), generator=generator) * 4
    return [t.to(DEVICE) for t in (tokens, torch.arange(SEQUENCE).expand(BATCH, -1), tokens + 1)]


class Run:
    """Training. `fp8` is None for a stock run, or the arguments of `enable_fp8`."""

    def __init__(self, fp8=None, ddp=None, before_optimizer=False, experts=False, **settings):
        self.gpt = gpt(**settings)
        for layer in self.gpt.decoder.layers if experts else ():
            for param in layer.mlp.parameters():
                param.allreduce = False  # How Megatron marks an expert's parameters.
        config = self.gpt.config
        self.ddp_config = DistributedDataParallelConfig(bucket_size=100_000, **(ddp or {}))
        self.model = DistributedDataParallel(config, self.ddp_config, self.gpt)
        if self.ddp_config.overlap_grad_reduce:
            config.no_sync_func = self.model.no_sync
        if before_optimizer:
            self.enable(fp8)
        optimizer_config = OptimizerConfig(
            lr=1e-3,
            bf16=config.bf16,
            fp16=config.fp16,
            initial_loss_scale=128,
            hysteresis=1,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=self.ddp_config.use_distributed_optimizer,
        )
        self.optimizer = get_megatron_optimizer(optimizer_config, [self.model])
        config.grad_scale_func = self.optimizer.scale_loss
        if not before_optimizer:
            self.enable(fp8)

    def enable(self, fp8):
        self.handle = None if fp8 is None else msamp_megatron.enable_fp8([self.model], **fp8)

    def backward(self, step=0, factor=1.0):
        """Return the loss, on the last pipeline stage."""
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=functools.partial(_forward, factor),
            data_iterator=iter([batch(2 * step), batch(2 * step + 1)]),
            model=[self.model],
            num_microbatches=2,
            seq_length=SEQUENCE,
            micro_batch_size=BATCH,
        )
        return float(losses[0]["loss"]) if losses else None

    def train(self, steps):
        losses = []
        for step in steps:
            losses.append(self.backward(step))
            assert self.optimizer.step()[0]
        return losses

    def gradients(self):
        """Return the reduced gradients that this rank's optimizer is about to use."""
        self.optimizer.prepare_grads()
        return [master.grad.clone() for master in self.optimizer.get_parameters()]

    def masters(self):
        return torch.cat([master.detach().flatten() for master in self.optimizer.get_parameters()])

    def finish_gather(self):
        """What Megatron's training loop does before it saves."""
        if self.ddp_config.overlap_param_gather:
            self.model.disable_forward_pre_hook()
            self.model.enable_forward_pre_hook()

    def weights(self):
        self.finish_gather()
        return torch.cat([param.detach().flatten() for param in self.gpt.parameters()])

    def assert_replicas_identical(self):
        assert_replicated(self.weights(), parallel_state.get_data_parallel_group())
        params = self.gpt.parameters()
        whole = [p.flatten() for p in params if not getattr(p, "tensor_model_parallel", False)]
        assert_replicated(torch.cat(whole), parallel_state.get_tensor_model_parallel_group())
        if dist.get_world_size(parallel_state.get_embedding_group()) > 1:
            tied = self.gpt.shared_embedding_or_output_weight()
            assert_replicated(tied, parallel_state.get_embedding_group())


def _forward(factor, batches, model):
    tokens, positions, labels = next(batches)

    def mean(losses):
        return losses.float().mean() * factor, {"loss": losses.detach().float().mean()}

    return model(tokens, positions, None, labels=labels), mean
