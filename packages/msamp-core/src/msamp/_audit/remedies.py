"""Why some traffic is exact, and which switch would compress it."""

import sys
from collections.abc import Iterator, Sequence
from types import FrameType

import torch
from torch import Tensor

from msamp._formats import Recipe
from msamp._wire import gate
from msamp._wire.gate import NVLINKED, SWITCHED_OFF
from msamp._wire.guards import is_in_backward

_ENABLE = "msamp.enable(model)"
_DEEPSPEED = '"msamp": {"enabled": true, "%s": true} in the DeepSpeed config'
_MEGATRON = "msamp_megatron.enable_fp8(model%s)"
_TENSOR_PARALLEL = "the styles in msamp.distributed.tensor_parallel"
_FUNCTIONS = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter_tensor",
    "all_to_all": "all_to_all_single",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "send": "isend",
}
_OF_OURS = {
    "weights=False": "msamp.enable(model, weights=True)",
    "excluded": "a shorter exclude",
    SWITCHED_OFF: "MSAMP_COMPRESS=1",
    NVLINKED: "MSAMP_COMPRESS=1",
}
_IN_BETWEEN = (
    "msamp._audit",
    "msamp._wire.guards",
    "torch._ops",
    "torch._dynamo",
    "torch._compile",
)
# The innermost caller whose module starts with one of these decides: its name, and its switch.
_CALLERS: dict[str, tuple[str, str | None]] = {
    "msamp._wire.running_sums": ("msamp's check of accumulated gradients", None),
    "msamp._wire": ("msamp's set-up", None),
    "msamp.distributed": ("msamp, for a reason that stats() has", None),
    "torch.distributed.checkpoint": ("a checkpoint", None),
    "torch.distributed.fsdp": ("FSDP", _ENABLE),
    "torch.distributed.pipelining": ("a pipeline stage", "msamp.enable(stage)"),
    "torch.distributed.tensor": ("DTensor", _TENSOR_PARALLEL),
    "torch.distributed.algorithms.ddp_comm_hooks": ("a hook of DDP's", f"{_ENABLE}, in its place"),
    "torch.nn.parallel": ("DDP's set-up or buffers", None),
    "deepspeed.moe": ("DeepSpeed's experts", _DEEPSPEED % "expert_parallel"),
    "deepspeed.runtime.pipe": ("DeepSpeed's pipeline", _DEEPSPEED % "pipeline_parallel"),
    "deepspeed.runtime": ("DeepSpeed", _DEEPSPEED % "gradients"),
    "megatron.core.pipeline_parallel": (
        "Megatron's pipeline",
        _MEGATRON % ", pipeline_parallel=True",
    ),
    "megatron.core.tensor_parallel.cross_entropy": ("Megatron's loss", None),
    "megatron.core": ("Megatron", _MEGATRON % ""),
}


def of_ours(reason: str | None) -> str | None:
    """Return the switch for what msamp has left exact, if it is not by design."""
    return _OF_OURS.get((reason or "").partition(";")[0])


def of_others(collective: str, tensors: Sequence[Tensor]) -> tuple[str, str | None]:
    """Return who has made the call that is under way, and the switch."""
    if collective == "barrier":
        return "no values", None
    caller, switch = _caller(collective)
    if switch is None:
        return f"sent by {caller}", None
    # FSDP2 gathers mixed dtypes as bytes.
    dtype = (
        torch.float32 if (caller, tensors[0].dtype) == ("FSDP", torch.uint8) else tensors[0].dtype
    )
    if reason := gate.why_exact(Recipe(), dtype, sum(tensor.numel() for tensor in tensors)):
        return reason, None
    return f"sent by {caller}", switch


def _caller(collective: str) -> tuple[str, str | None]:
    modules = [name for name in _modules_on_the_stack() if not name.startswith(_IN_BETWEEN)]
    in_backward = is_in_backward()
    from_native_code = not modules or modules[0].startswith("torch.autograd")
    if in_backward and from_native_code and collective == "all_reduce":
        return "DDP", _ENABLE
    for module in modules:
        if module.startswith("torch.autograd") and in_backward:
            break  # The rest has only called backward.
        for prefix, (caller, switch) in _CALLERS.items():
            if module.startswith(prefix):
                return _refined(caller, switch, collective)
        if not module.startswith(("torch.", "deepspeed.", "typing_extensions", "contextlib")):
            break
    function = _FUNCTIONS.get(collective)
    return "other code", function and f"msamp.distributed.{function}"


def _refined(caller: str, switch: str | None, collective: str) -> tuple[str, str | None]:
    if collective == "broadcast" and caller in ("DeepSpeed", "Megatron", "FSDP"):
        return f"{caller}'s set-up", None
    if (caller, collective) == ("DeepSpeed", "all_gather"):
        return caller, _DEEPSPEED % "weights"
    if (caller, collective) == ("Megatron", "all_to_all"):
        return "Megatron's experts", _MEGATRON % ", expert_parallel=True"
    return caller, switch


def _modules_on_the_stack() -> Iterator[str]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame.f_globals.get("__name__", "")
        frame = frame.f_back
