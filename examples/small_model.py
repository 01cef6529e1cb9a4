"""The model and the training loop that several examples share. It learns to count in threes."""

import os
from collections.abc import Iterator, Sequence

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
        return self.head(x)


def mlp() -> nn.Sequential:
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


def layers() -> list[nn.Module]:
    """Return a simpler model, as layers that are easy to split."""
    return [nn.Embedding(VOCABULARY, WIDTH), mlp(), mlp(), nn.Linear(WIDTH, VOCABULARY)]


def start() -> torch.device:
    """Join the other ranks, and return this one's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    return device


def batches(device: torch.device, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield tokens, and the tokens that follow them."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(STEPS):
        first = torch.randint(VOCABULARY, (8, 1), generator=generator)
        text = ((first + 3 * torch.arange(CONTEXT + 1)) % VOCABULARY).to(device)
        yield text[:, :-1].contiguous(), text[:, 1:].contiguous()


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def report(losses: Sequence[float]) -> None:
    """Print some of the losses, and what this rank has sent."""
    for step in (1, STEPS // 2, STEPS):
        print(f"step {step}: loss {losses[step - 1]:.3f}")
    for kind, traffic in msamp.stats().items():
        sent, exact = traffic["bytes_sent"] / 1e6, traffic["bytes_if_exact"] / 1e6
        print(f"{kind}: {sent:.2f} MB instead of {exact:.2f} MB")


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    device: torch.device,
    seed: int | None = None,
) -> None:
    """By default each rank has batches of its own."""
    losses = []
    for tokens, labels in batches(device, dist.get_rank() if seed is None else seed):
        loss = loss_of(model(tokens), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if dist.get_rank() == 0:
        report(losses)
