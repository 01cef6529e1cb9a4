"""Megatron-Core's mixture of experts and its pipelines. See workload_parts.py."""

import contextlib
import functools
import warnings

import torch
import torch.distributed as dist
from workload_parts import LR, MICRO_BATCHES, SEQUENCE, VOCABULARY, WIDTH, batch_of, flat

with warnings.catch_warnings(action="ignore"):  # It names each accelerator library that is missing.
    from megatron.core import parallel_state, tensor_parallel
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

PARALLELISM = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)


@contextlib.contextmanager
def model_parallel(on_gpu=False, **parallelism):
    stand_ins = contextlib.nullcontext() if on_gpu else msamp_megatron.testing.cpu_mode()
    with stand_ins, warnings.catch_warnings(action="ignore"):
        before = set(dist.distributed_c10d._world.pg_map)
        parallel_state.initialize_model_parallel(**parallelism)
        if on_gpu:
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        dist.barrier()  # Or a rank may close a group while another is still connecting to it.
        try:
            yield
        finally:
            parallel_state.destroy_model_parallel()
            # Megatron leaves dozens of groups behind, and each has a thread that polls.
            for group in set(dist.distributed_c10d._world.pg_map) - before:
                dist.destroy_process_group(group)


def chunks_of(dtype, settings):
    torch.manual_seed(0)
    config = TransformerConfig(
        hidden_size=WIDTH,
        ffn_hidden_size=WIDTH,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        add_bias_linear=False,
        use_cpu_initialization=True,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        finalize_model_grads_func=finalize_model_grads,
        **settings,
    )
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    sharded = DistributedDataParallelConfig(use_distributed_optimizer=True)
    virtual = config.virtual_pipeline_model_parallel_size
    for place in range(virtual) if virtual else [None]:
        ends = {
            "pre_process": parallel_state.is_pipeline_first_stage(not virtual, place),
            "post_process": parallel_state.is_pipeline_last_stage(not virtual, place),
        }
        gpt = GPTModel(config, spec, VOCABULARY, SEQUENCE, vp_stage=place, **ends).to(dtype)
        gpt.model_type = None
        yield DistributedDataParallel(config, sharded, gpt)


def forward(batches, model):
    tokens, labels = next(batches)
    positions = torch.arange(SEQUENCE).expand(len(tokens), -1)

    def mean(losses):
        return losses.float().mean(), {"loss": losses.detach().float().mean()}

    return model(tokens, positions, None, labels=labels), mean


@contextlib.contextmanager
def gpt(**settings):
    handles = []

    def make(recipe, dtype, batch):
        chunks, size = list(chunks_of(dtype, settings)), batch // MICRO_BATCHES
        precision = {"bf16": dtype == torch.bfloat16, "params_dtype": dtype}
        options = OptimizerConfig(lr=LR, use_distributed_optimizer=True, **precision)
        optimizer = get_megatron_optimizer(options, chunks)
        if recipe:
            everything = {"expert_parallel": True, "pipeline_parallel": True}
            handles.append(msamp_megatron.enable_fp8(chunks, recipe, **everything))

        def step(index):
            tokens, labels = batch_of(index, batch, parallel_state.get_data_parallel_rank())
            optimizer.zero_grad()
            for chunk in chunks:
                chunk.zero_grad_buffer()
            losses = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=[
                    zip(tokens.split(size), labels.split(size), strict=True) for _ in chunks
                ],
                model=chunks,
                num_microbatches=MICRO_BATCHES,
                seq_length=SEQUENCE,
                micro_batch_size=size,
            )
            optimizer.step()
            loss = sum(each["loss"].item() for each in losses) / len(losses) if losses else None
            parts = getattr(optimizer, "chained_optimizers", [optimizer])
            return loss, flat(master.grad for part in parts for master in part.get_parameters())

        return step

    with model_parallel(**{key: settings[key] for key in PARALLELISM if key in settings}):
        yield make
        for handle in handles:
            handle.disable()


# With one layer, the first step's routing comes before anything is rounded.
MIXTURE = {"num_layers": 1, "num_moe_experts": 4, "expert_model_parallel_size": 2}

WORKLOADS = {
    "experts": functools.partial(gpt, **MIXTURE, moe_token_dispatcher_type="alltoall"),
    "pipeline": functools.partial(gpt, num_layers=2, pipeline_model_parallel_size=2),
}
