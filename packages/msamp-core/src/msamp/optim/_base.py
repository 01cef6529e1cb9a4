"""What MS-AMP's programs expect of any low-bit optimizer."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from msamp._policy import roles
from msamp.distributed import sharded
from msamp.optim import _shards


class LBOptimizer(Optimizer):
    """The base of the low-bit optimizers. A subclass defines `lb_step`.

    Attributes:
        set_grad_none: What `zero_grad()` does by default: drop the gradients, or fill them with 0.
    """

    __module__ = "msamp.optim"

    set_grad_none = True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"set_grad_none": self.set_grad_none}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a step, and return what `closure` returns."""
        return self.lb_step(closure)

    def lb_step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define lb_step")

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def all_reduce_grads(self, model: nn.Module) -> None:
        """Average the gradients of `model`'s linear weights exactly, unless a wrapper does."""
        wrapped = any(isinstance(module, DistributedDataParallel) for module in model.modules())
        if wrapped or not dist.is_initialized() or any(map(_shards.is_sharded, model.parameters())):
            return
        layers = filter(roles.is_linear, model.modules())
        weights = dict.fromkeys(layer._parameters.get("weight") for layer in layers)
        gradients = [w.grad for w in weights if w is not None and w.grad is not None]
        # Rounding would harm gradients that a wrapper out of sight has averaged already.
        sharded.all_reduce(
            gradients, dist.ReduceOp.AVG, exact=["all_reduce_grads"] * len(gradients)
        )
