"""A weight that is held as FP8, and has real values only for the length of an operation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten


class CodedWeight(Tensor):
    """A read-only matrix whose values come from `decode`. Its gradient is an ordinary tensor.

    `FP8Linear` saves the weight itself for backward, and so never holds its values. Any other
    operation works too, on a decoded copy.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _decode: Callable[[], Tensor]
    _transposed: bool

    @staticmethod
    def __new__(
        cls,
        decode: Callable[[], Tensor],
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
        transposed: bool = False,
    ) -> "CodedWeight":
        strides = (1, shape[0]) if transposed else (shape[1], 1)
        weight = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        weight._decode, weight._transposed = decode, transposed
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CodedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (_aten.detach.default, _aten.alias.default, _aten.t.default):
            weight, flip = args[0], func is _aten.t.default
            shape = weight.shape[::-1] if flip else weight.shape
            transposed = weight._transposed != flip
            with torch.inference_mode(weight.is_inference()):  # A view is of its base's kind.
                return cls(weight._decode, shape, weight.dtype, weight.device, transposed)
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs.get(argument.name)
                if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):
                    raise RuntimeError(
                        f"{func} cannot change a gathered FP8 weight: reshard the unit, and change "
                        "the sharded parameter"
                    )
        args, kwargs = tree_map_only(cls, values_of, (args, kwargs))
        return func(*args, **kwargs)


def values_of(weight: Tensor) -> Tensor:
    """Return a `CodedWeight`'s values, outside autograd, and any other tensor as it is."""
    if not isinstance(weight, CodedWeight):
        return weight
    values = weight._decode()
    return values.t() if weight._transposed else values
