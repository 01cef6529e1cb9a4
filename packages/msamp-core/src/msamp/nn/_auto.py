"""What `gemm="auto"` chooses: FP8 only under `torch.compile`.

Eagerly, each cast is several passes over memory, which cost more than the faster matmul saves.
"""

import functools
import logging
import weakref
from typing import Any

import torch
from torch import nn

from msamp._wire.guards import is_in_backward, runs_while_compiling

_logger = logging.getLogger("msamp")
_compiled_on: set[torch.device] = set()
_eager_forwards: weakref.WeakKeyDictionary[nn.Module, tuple[int, int]] = weakref.WeakKeyDictionary()
"""How many of a layer's eager forwards await recomputing, and its weight's version then."""


def uses_fp8(layer: Any, device: torch.device) -> bool:
    """Return whether this forward uses FP8 matmuls.

    Activation checkpointing can recompute a compiled forward eagerly, and must then choose alike.
    A compiled forward cannot record that it ran, so the eager ones are counted instead.
    """
    if torch.compiler.is_compiling():
        return _when_compiled(device)
    if not has_fp8_matmuls(device) or torch.is_inference_mode_enabled():
        return False
    pending, version = _eager_forwards.get(layer, (0, -1))
    if is_in_backward():  # Perhaps a second time on the same graph.
        _eager_forwards[layer] = max(pending - 1, 0), version
        return device in _compiled_on and not pending and version != layer.weight._version
    if _is_checkpointed():
        _eager_forwards[layer] = pending + 1, layer.weight._version
    return False


def _is_checkpointed() -> bool:
    """Reentrant checkpointing is an autograd Function, which turns forward mode off."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return not torch._C._is_fwd_grad_enabled() or hooks is not None


@runs_while_compiling
def _when_compiled(device: torch.device) -> bool:
    _compiled_on.add(device)
    return has_fp8_matmuls(device)


@functools.cache
def has_fp8_matmuls(device: torch.device) -> bool:
    has_them = _capability(device) >= (8, 9)
    choice = (
        "FP8 matmuls under torch.compile, and the ordinary matmul eagerly, where that is faster"
        if has_them
        else "the ordinary matmul, also under torch.compile, since it has no FP8 matmuls"
    )
    _logger.info('on %s, gemm="auto" uses %s', device, choice)
    return has_them


def _capability(device: torch.device) -> tuple[int, int]:
    nvidia = device.type == "cuda" and torch.version.hip is None
    return torch.cuda.get_device_capability(device) if nvidia else (0, 0)
