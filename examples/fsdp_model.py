"""The model and the training loop of both FSDP examples. It learns to count in threes."""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import msamp

VOCABULARY, WIDTH, CONTEXT, STEPS = 64, 128, 16, 20


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x.flatten(0, 1))


def start() -> torch.device:
    """Join the other ranks, and return this one's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    return device


def train(model: nn.Module, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(1, STEPS + 1):
        first = torch.randint(VOCABULARY, (4, 1), generator=generator)
        text = ((first + 3 * torch.arange(CONTEXT + 1)) % VOCABULARY).to(device)
        loss = nn.functional.cross_entropy(model(text[:, :-1]), text[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step in (1, STEPS // 2, STEPS):
            print(f"step {step}: loss {loss.item():.3f}")
    if dist.get_rank() == 0:
        for kind, traffic in msamp.stats().items():
            sent, exact = traffic["bytes_sent"] / 1e6, traffic["bytes_if_exact"] / 1e6
            print(f"{kind}: {sent:.1f} MB instead of {exact:.1f} MB")
