"""`msamp.decisions`: what the integration that a model is under does with each parameter."""

from torch import nn

from msamp._policy import roles
from msamp._switch import watch
from msamp.ddp import _wrappers
from msamp.distributed import policy


def decisions(model: nn.Module) -> dict[str, policy.Decision]:
    """Return, by each parameter's name, why its weight and gradient are not rounded on the wire.

    None means rounded. A parameter that no integration handles is left out. Where `stats()` says
    that a whole group is not compressed, nothing on it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"decisions expects a torch.nn.Module, but got {type(model).__name__}")
    watch.examine(model)
    _wrappers.announce_those_in(model)
    return {
        f"{prefix}.{name}".removeprefix("."): decision
        for prefix, module in roles.named_modules(model)
        for name, decision in policy.announced(module).items()
    }
