"""What `gemm="auto"` chooses: FP8 only under `torch.compile`.

Eagerly, each cast is several passes over memory, which cost more than the faster matmul saves.
"""

import functools
import logging
import weakref

import torch
from torch import nn

from msamp._engine.guards import runs_while_compiling

_logger = logging.getLogger("msamp")
_compiled_on: set[torch.device] = set()
_eager_forwards: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
"""How many of each layer's eager forwards may yet be recomputed."""


def uses_fp8(layer: nn.Module, device: torch.device) -> bool:
    """Activation checkpointing can recompute a compiled forward eagerly. It must choose alike."""
    if torch.compiler.is_compiling():
        return _when_compiled(device)
    if not has_fp8_matmuls(device):
        return False
    pending = _eager_forwards.get(layer, 0)
    if torch._C._current_graph_task_id() != -1:  # In backward.
        _eager_forwards[layer] = max(pending - 1, 0)
        return not pending and device in _compiled_on
    # Reentrant checkpointing runs in an autograd Function, which also turns forward mode off.
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    _eager_forwards[layer] = pending + (torch.is_grad_enabled() or in_function)
    return False


@runs_while_compiling
def _when_compiled(device: torch.device) -> bool:
    if has_fp8_matmuls(device):
        _compiled_on.add(device)
        _eager_forwards.clear()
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
