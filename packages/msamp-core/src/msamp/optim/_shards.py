"""Sharded parameters: the optimizer works on this rank's part, and checkpoints show the whole."""

import sys
import traceback
from typing import Any

from torch import Tensor


def is_sharded(parameter: Tensor) -> bool:
    """Return whether a checkpoint of this parameter's state may be cut in other places later."""
    return is_of_fsdp1(parameter) or _dtensor(parameter) is not None


def is_of_fsdp1(parameter: Tensor) -> bool:
    return any(hasattr(parameter, mark) for mark in ("_fsdp_flattened", "_is_flat_param"))


def is_asked_by_a_resharder() -> bool:
    """Return whether torch's distributed checkpoint or FSDP is among the callers.

    They take an optimizer's state as the pattern of what to read and how to cut it, and have no
    other way to say so.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    packages = ("torch.distributed.checkpoint", "torch.distributed.fsdp")
    return any(frame.f_globals.get("__name__", "").startswith(packages) for frame in frames)


def local(parameter: Tensor) -> Tensor:
    """Return this rank's values as a plain tensor, sharing their memory."""
    dtensor = _dtensor(parameter.detach())
    values: Any = parameter.detach() if dtensor is None else dtensor.to_local()
    if hasattr(values, "__tensor_flatten__"):  # Such as torchao's weights, which wrap their master.
        inner = (getattr(values, name) for name in values.__tensor_flatten__()[0])
        masters = [t for t in inner if (t.shape, t.dtype) == (values.shape, values.dtype)]
        if len(masters) != 1:
            raise TypeError(f"low-bit Adam cannot find the values of a {type(values).__name__}")
        values = masters[0].detach()
    plain: Tensor = values
    return plain


def local_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Return the part of `tensor`, which has the parameter's shape, that goes with `local`."""
    layout, dtensor = _dtensor(parameter), _dtensor(tensor)
    if layout is None:
        return local(tensor if dtensor is None else dtensor.full_tensor())
    mesh, placements = layout.device_mesh, layout.placements
    if dtensor is None:
        return local(_module().distribute_tensor(tensor, mesh, placements, src_data_rank=None))
    same = dtensor.placements == placements
    return local(dtensor if same else dtensor.redistribute(mesh, placements))


def local_pair(parameter: Any, gradient: Any) -> tuple[Tensor, Tensor]:
    """Return `local` and `local_like`. The usual DTensors go without a dispatch, which is slow."""
    if type(parameter) is type(gradient) is getattr(_module(), "DTensor", None):
        pair = parameter._local_tensor, gradient._local_tensor
        if type(pair[0]) is type(pair[1]) is Tensor and parameter.placements == gradient.placements:
            return pair
    return local(parameter), local_like(gradient, parameter)


def unwrapped(value: Any) -> Any:
    """Return what a DTensor holds on this rank, and anything else as it is."""
    return value if _dtensor(value) is None else value._local_tensor


def sharded_like(values: Tensor, parameter: Tensor) -> Tensor:
    """Return this rank's values with the parameter's sharding."""
    if (layout := _dtensor(parameter)) is not None:
        values = _module().DTensor.from_local(
            values,
            layout.device_mesh,
            layout.placements,
            shape=layout.shape,
            stride=layout.stride(),
        )
    return values


def _module() -> Any:
    # It is slow to import, and whoever has a DTensor has imported it.
    return sys.modules.get("torch.distributed.tensor")


def _dtensor(tensor: Tensor) -> Any:
    return tensor if isinstance(tensor, getattr(_module(), "DTensor", ())) else None
