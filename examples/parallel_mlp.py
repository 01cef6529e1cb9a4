"""A column-then-row parallel MLP from msamp's mappings, compared with the unsharded one.

torchrun --nproc-per-node 2 examples/parallel_mlp.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import msamp
from msamp.distributed import mappings

TOKENS, WIDTH = 128, 256


def shard(tensor: Tensor, dim: int = 0) -> Tensor:
    return tensor.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()].clone()


class ParallelMLP(nn.Module):
    """Each rank has a share of the hidden units and, with sequence parallelism, of the tokens."""

    def __init__(
        self, up: nn.Linear, down: nn.Linear, sequence_parallel: bool, recipe: msamp.Recipe | None
    ) -> None:
        super().__init__()
        self.up_weight = nn.Parameter(shard(up.weight))
        self.up_bias = nn.Parameter(shard(up.bias))
        self.down_weight = nn.Parameter(shard(down.weight, dim=1))
        self.down_bias = nn.Parameter(down.bias.detach().clone())
        self.sequence_parallel, self.recipe = sequence_parallel, recipe

    def forward(self, x: Tensor) -> Tensor:
        group, bias = dist.group.WORLD, self.down_bias
        if self.sequence_parallel:
            enter = mappings.gather_from_sequence_parallel_region
            leave = mappings.scatter_to_sequence_parallel_region
            # Each rank sees only its own tokens, so the bias's gradient has to be summed.
            bias = mappings.copy_to_model_parallel_region(bias, group)
        else:
            enter = mappings.copy_to_model_parallel_region
            leave = mappings.reduce_from_model_parallel_region
        hidden = F.gelu(F.linear(enter(x, group, recipe=self.recipe), self.up_weight, self.up_bias))
        return leave(F.linear(hidden, self.down_weight), group, recipe=self.recipe) + bias


def compare(
    sequence_parallel: bool, recipe: msamp.Recipe | None, dtype: torch.dtype, device: str = "cpu"
) -> dict[str, float]:
    """Return the relative error of the output and of each gradient, against float32 unsharded."""
    torch.manual_seed(0)
    up, down = (
        nn.Linear(WIDTH, 4 * WIDTH, device=device),
        nn.Linear(4 * WIDTH, WIDTH, device=device),
    )
    x = torch.randn(TOKENS, WIDTH, device=device, requires_grad=True)
    upstream = torch.randn_like(x)
    y = down(F.gelu(up(x)))
    y.backward(upstream)

    tokens = shard if sequence_parallel else lambda tensor: tensor.detach().clone()
    model = ParallelMLP(up, down, sequence_parallel, recipe).to(dtype)
    my_x = tokens(x).to(dtype).requires_grad_()
    my_y = model(my_x)
    my_y.backward(tokens(upstream).to(dtype))
    pairs = {
        "output": (my_y.detach(), tokens(y)),
        "input": (my_x.grad, tokens(x.grad)),
        "up.weight": (model.up_weight.grad, shard(up.weight.grad)),
        "up.bias": (model.up_bias.grad, shard(up.bias.grad)),
        "down.weight": (model.down_weight.grad, shard(down.weight.grad, dim=1)),
        "down.bias": (model.down_bias.grad, down.bias.grad),
    }
    return {
        name: float((got - right).norm() / right.norm()) for name, (got, right) in pairs.items()
    }


def largest(errors):
    """Unlike Python's `max`, torch's keeps a NaN."""
    return torch.tensor([*errors.values()]).max().item()


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    for sequence_parallel in (False, True):
        exact = compare(sequence_parallel, None, torch.float32, device)
        msamp.reset_stats()
        fp8 = compare(sequence_parallel, msamp.Recipe(), torch.bfloat16, device)
        sent, in_bf16 = (
            sum(traffic[key] for traffic in msamp.stats().values())
            for key in ("bytes_sent", "bytes_if_exact")
        )
        if dist.get_rank() == 0:
            print(
                f"{sequence_parallel=}: largest error {largest(exact):.0e} exact, "
                f"{largest(fp8):.1%} in FP8 at {sent / max(in_bf16, 1):.3f} of bf16's bytes"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
