"""DTensor tensor parallelism and torch's pipelines. See workload_parts.py."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from workload_parts import LR, MICRO_BATCHES, Block, batch_of, flat, layers, loss_of

import msamp


def parallelized(model, mesh, recipe, sequence_parallel):
    styles = parallel if recipe is None else msamp.distributed.tensor_parallel
    options = {} if recipe is None else {"recipe": recipe}
    between = Shard(1) if sequence_parallel else Replicate()
    for block in (m for m in model if isinstance(m, Block)):
        plan = {
            "mlp": styles.PrepareModuleInput(
                input_layouts=between, desired_input_layouts=Replicate(), **options
            ),
            "mlp.gate": styles.ColwiseParallel(**options),
            "mlp.up": styles.ColwiseParallel(**options),
            "mlp.down": styles.RowwiseParallel(output_layouts=between, **options),
        } | ({"norm": parallel.SequenceParallel()} if sequence_parallel else {})
        parallel.parallelize_module(block, mesh, plan)
    embedding = styles.RowwiseParallel(input_layouts=Replicate(), output_layouts=between, **options)
    parallel.parallelize_module(model[0], mesh, embedding)
    head = styles.ColwiseParallel(input_layouts=between, use_local_output=False, **options)
    parallel.parallelize_module(model[-1], mesh, head)
    return model


@contextlib.contextmanager
def tensor_parallel(sequence_parallel=False, compiler=None):
    """Two ranks are tensor parallel. With more, FSDP2 shards over the rest."""
    mesh = dist.init_device_mesh(
        "cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp")
    )

    def make(recipe, dtype, batch):
        model = parallelized(
            nn.Sequential(*layers()).to(dtype), mesh["tp"], recipe, sequence_parallel
        )
        for block in model[1:-1] if compiler and recipe else ():
            block.compile(backend=compiler, fullgraph=True)
        if mesh["dp"].size() > 1:
            for unit in (*model[1:-1], model):
                fully_shard(unit, mesh=mesh["dp"])
            recipe and msamp.enable(model, recipe)
        optimizer = torch.optim.AdamW(model.parameters(), LR, foreach=False)

        def step(index):
            tokens, labels = batch_of(index, batch, mesh["dp"].get_local_rank())
            optimizer.zero_grad()
            with parallel.loss_parallel():
                (loss := loss_of(model(tokens), labels)).backward()
            optimizer.step()
            return loss.item(), flat(p.grad for p in model.parameters())

        return step

    yield make


@contextlib.contextmanager
def pipeline(schedule="Schedule1F1B", stages_a_rank=1):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = ranks * stages_a_rank

    def make(recipe, dtype, batch):
        embedding, *blocks, head = layers(count)
        parts = [nn.Sequential(block) for block in blocks]
        parts[0].insert(0, embedding), parts[-1].append(head)
        own = range(rank, count, ranks)
        cpu, model = torch.device("cpu"), nn.ModuleList(parts[index].to(dtype) for index in own)
        stages = [pipelining.PipelineStage(parts[index], index, count, cpu) for index in own]
        for stage in stages if recipe else ():
            msamp.enable(stage, recipe)
        given = stages if stages_a_rank > 1 else stages[0]
        runner = getattr(pipelining, schedule)(given, MICRO_BATCHES, loss_fn=loss_of)
        optimizer = torch.optim.AdamW(model.parameters(), LR)

        def step(index):
            (tokens, labels), losses = batch_of(index, batch), []
            optimizer.zero_grad()
            target = {"target": labels, "losses": losses} if rank == ranks - 1 else {}
            runner.step(*[tokens] * (rank == 0), **target)
            optimizer.step()
            loss = torch.stack(losses).mean().item() if losses else None
            return loss, flat(p.grad for p in model.parameters())

        return step

    yield make


WORKLOADS = {
    "tensor parallel": tensor_parallel,
    "sequence parallel": functools.partial(tensor_parallel, sequence_parallel=True),
    "pipeline": pipeline,
}
