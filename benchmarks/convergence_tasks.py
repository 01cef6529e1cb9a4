"""What convergence.py trains. The text is Python's help topics, with the last tenth held out."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from msamp._bench import gpt

CONTEXT = 64
DISTILGPT2 = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    """Makes a model that maps windows of tokens to their loss."""
    batch: Callable[..., Tensor]
    """Takes a generator, and optionally a number of windows."""
    held_out: Tensor
    lr: float
    warm_up: int
    steps: int
    points: int
    """How often the held-out loss is measured."""

    def learning_rate(self, index: int, steps: int) -> float:
        return self.lr * min((index + 1) / self.warm_up, 1 - index / steps)


def batch_order(seed: int) -> torch.Generator:
    """What draws this rank's batches."""
    return torch.Generator().manual_seed(1000 * seed + dist.get_rank())


@torch.no_grad()
def held_out_loss(task: Task, model: nn.Module) -> float:
    loss = model(task.held_out[dist.get_rank() :: dist.get_world_size()])
    if isinstance(model, FSDPModule):  # The root stays gathered after a forward.
        model.reshard()
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


def small_gpt(device: torch.device) -> Task:
    corpus = gpt.Corpus(gpt.read_text(None, CONTEXT), CONTEXT, device)
    return Task(
        model=lambda: gpt.GPT(width=128, depth=2, context=CONTEXT).to(device),
        batch=lambda order, size=8: corpus.batch(size, order),
        held_out=corpus.held_out[:512],
        lr=2e-3,
        warm_up=20,
        steps=600,
        points=10,
    )


class Pretrained(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        self.model = AutoModelForCausalLM.from_pretrained(DISTILGPT2, **no_dropout).train()

    def forward(self, windows: Tensor) -> Tensor:
        return self.model(windows, labels=windows, use_cache=False).loss


def distilgpt2(device: torch.device) -> Task:
    from transformers import AutoTokenizer

    # Runs of spaces would be a quarter of the tokens, and learning those would hide all else.
    text = " ".join(gpt.read_text(None, CONTEXT).decode().split())
    ids = AutoTokenizer.from_pretrained(DISTILGPT2)(text, verbose=False).input_ids
    training, rest = torch.tensor(ids, device=device).tensor_split([len(ids) * 9 // 10])
    windows, held_out = training.unfold(0, CONTEXT, 1), rest.unfold(0, CONTEXT, CONTEXT)
    return Task(
        model=lambda: Pretrained().to(device),
        batch=lambda order, size=2: windows[torch.randint(len(windows), (size,), generator=order)],
        held_out=held_out[:: len(held_out) // 32][:32],
        lr=1e-4,
        warm_up=4,
        steps=40,
        points=2,
    )


TASKS = {"gpt": small_gpt, "distilgpt2": distilgpt2}
