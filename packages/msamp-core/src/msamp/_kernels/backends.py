"""Chooses the back end that runs the kernels on a device."""

import functools
import importlib
import os
import warnings
from collections.abc import Sequence
from types import ModuleType

import torch

_MODULES = {"native": "native", "triton": "gpu", "torch": "reference"}


def backend_name(device: torch.device) -> str:
    """Return the device's default back end, or the one that MSAMP_KERNELS names."""
    name = os.environ.get("MSAMP_KERNELS")
    if not name:
        if device.type == "cuda" and _has_triton(device):
            return "triton"
        return "native" if device.type == "cpu" else "torch"
    if name not in _MODULES:
        raise ValueError(f"MSAMP_KERNELS must be one of {tuple(_MODULES)}, but is {name!r}")
    if name == "native" and device.type != "cpu":
        raise ValueError(f"MSAMP_KERNELS=native serves CPU tensors, but got one on {device}")
    if name == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            f"MSAMP_KERNELS=triton serves CUDA tensors, but got one on {device}: "
            "set TRITON_INTERPRET=1 to run it there"
        )
    return name


@functools.cache
def _has_triton(device: torch.device) -> bool:
    """Triton needs a C compiler at its first launch. That must not fail inside a collective."""
    try:
        load("triton").try_a_launch(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(
            f"msamp runs its much slower torch kernels on the GPU, since Triton failed: {error}",
            stacklevel=1,
        )
        return False
    return True


def refuse_capture(name: str, device: torch.device, frozen: str) -> None:
    """Raise if a CUDA graph is being captured. Its replays would all use the same `frozen`."""
    if is_capturing(device):
        raise RuntimeError(
            f"{name} cannot be captured in a CUDA graph, which would freeze {frozen}. "
            "Call it outside the graph"
        )


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def addresses_of(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    """Return each tensor's address, and zero for None."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def backend(device: torch.device) -> ModuleType:
    """Return the module that has the kernels for `device`."""
    return load(backend_name(device))


def describe(device: torch.device) -> str:
    """Return the back end's name for a report, with the instruction set of the native one."""
    name = backend_name(device)
    return f"native ({load(name).instruction_set})" if name == "native" else name


@functools.cache
def load(name: str) -> ModuleType:
    """Import a back end. If it is missing, the ImportError says what to do."""
    return importlib.import_module(f"msamp._kernels.{_MODULES[name]}")
