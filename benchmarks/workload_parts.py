"""What the workloads of benchmarks/activations.py share. The tests run them too.

A *workload* is a context manager that gives `make(recipe, dtype, batch)`. That builds a model,
stock for a recipe of None, and returns `step(index)`, which trains it on a batch. A step returns
its loss, or None on a rank that has none, and this rank's gradients.
"""

import torch
from torch import nn

VOCABULARY, WIDTH, SEQUENCE, MICRO_BATCHES, LR = 64, 128, 32, 4, 1e-3


def batch_of(index, size, replica=0):
    """Return tokens and their successors. Each sequence counts upwards by a random stride."""
    generator = torch.Generator().manual_seed(1000 * index + replica)
    start, stride = torch.randint(VOCABULARY, (2, size, 1), generator=generator)
    tokens = (start + (1 + stride % 2) * torch.arange(SEQUENCE + 1)) % VOCABULARY
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.float().flatten(0, -2), labels.flatten())


def flat(tensors):
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors if tensor is not None)
    return torch.cat([tensor.detach().flatten().float() for tensor in local])


class GatedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), GatedMlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def layers(blocks=2):
    """Return a small language model, which is the same on all ranks, as a list."""
    torch.manual_seed(0)
    inner = [Block() for _ in range(blocks)]
    return [nn.Embedding(VOCABULARY, WIDTH), *inner, nn.Linear(WIDTH, VOCABULARY)]
