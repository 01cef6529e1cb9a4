"""What `cpu_mode` replaces, and with what."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from msamp_megatron import _internals

_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")


def stand_ins() -> Iterator[tuple[Any, str, Any]]:
    """Yield an owner, the name of its attribute, and the replacement."""
    for name in _FACTORIES:
        yield torch, name, _on_cpu(getattr(torch, name))
    yield torch.cuda, "current_device", lambda: torch.device("cpu")
    yield torch.cuda, "synchronize", _nothing
    yield torch.cuda, "Stream", _NoStream
    yield torch.cuda, "current_stream", _NoStream
    yield torch.cuda, "stream", lambda stream: contextlib.nullcontext()
    yield *_internals.router_matmul(), None
    yield torch.distributed, "all_to_all_single", _with_lists(torch.distributed.all_to_all_single)
    yield Tensor, "record_stream", _nothing
    yield torch.cuda, "is_current_stream_capturing", lambda: False
    yield *_internals.rotary_torch(), _TorchWithoutCuda()
    yield Tensor, "cuda", lambda tensor, *args, **kwargs: tensor
    yield Tensor, "type", _cuda_type
    yield *_internals.rng_fork(), lambda *args, **kwargs: contextlib.nullcontext()
    for place in _internals.cuda_rng_state_accessors():
        yield *place, _nothing
    norm, name = _internals.torch_norm_constructor()
    yield norm, name, staticmethod(_sequence_parallel(getattr(norm, name)))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _NoStream:
    __init__ = wait_stream = synchronize = _nothing

    def record_event(self) -> "_NoStream":
        return self


def _with_lists(all_to_all: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron turns split sizes into NumPy arrays only if they come from a GPU."""

    def call(*args: Any, **kwargs: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if isinstance(kwargs.get(name), Tensor):
                kwargs[name] = kwargs[name].tolist()
        return all_to_all(*args, **kwargs)

    return call


class _TorchWithoutCuda:
    """For a module that calls `torch.device("cuda", ...)`: others need the class for isinstance."""

    def __getattr__(self, name: str) -> Any:
        return (lambda *args: torch.device("cpu")) if name == "device" else getattr(torch, name)


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Tensor:
        if "device" in kwargs and str(kwargs["device"]).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _cuda_type(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Megatron's optimizers tell dtypes apart by names like "torch.cuda.FloatTensor"."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    if isinstance(result, str) and tensor.is_cpu:
        return result.replace("torch.", "torch.cuda.")
    return result


def _sequence_parallel(construct: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    """Let torch's norms be sequence parallel. Megatron sums the gradients of marked parameters."""

    def make(cls: type, config: Any, *args: Any, **kwargs: Any) -> nn.Module:
        plain = copy.copy(config)
        plain.sequence_parallel = False
        norm = construct(cls, plain, *args, **kwargs)
        for param in norm.parameters():
            vars(param)["sequence_parallel"] = config.sequence_parallel
        return norm

    return make
