"""A weight that is held as payloads, and has real values only for the length of an operation."""

import functools
import json
from collections.abc import Sequence
from itertools import groupby
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from msamp._formats import FLOAT_DTYPES, Codec
from msamp._kernels import backends, segments
from msamp._kernels.segments import CODED, FIRST_TENSOR, SCRATCH, Kernel, Operand, Stage

_aten = torch.ops.aten


def packing_of(codec: Codec, pieces: Sequence[int], shape: Sequence[int]) -> str:
    """Return a coded matrix's layout as JSON, since a custom operator cannot take a `Codec`."""
    runs = [[numel, len(list(run))] for numel, run in groupby(pieces)]
    return json.dumps([codec.format.name, codec.block_size, runs, list(shape)])


def stand_in(payloads: Tensor, values: Tensor | None) -> None:
    """Make exact values stand in for these payloads, until this is called with None.

    They are kept on the storage, where a compiled graph finds them too.
    """
    vars(payloads.untyped_storage())["msamp_values"] = values


class CodedWeight(Tensor):
    """A read-only matrix that is decoded for each use. Its gradient is an ordinary tensor.

    `FP8Linear` saves the weight itself for backward, and so never holds its values. Any other
    operation works too, on a decoded copy.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    payloads: Tensor
    packing: str
    transposed: bool

    @staticmethod
    def __new__(
        cls, payloads: Tensor, packing: str, dtype: torch.dtype, transposed: bool = False
    ) -> "CodedWeight":
        rows, columns = _shape(packing)
        shape, strides = (rows, columns), (columns, 1)
        if transposed:
            shape, strides = shape[::-1], strides[::-1]
        weight = Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=dtype, device=payloads.device
        )
        weight.payloads, weight.packing, weight.transposed = payloads, packing, transposed
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CodedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["payloads"], (self.packing, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: Any, *outer: Any) -> "CodedWeight":
        return CodedWeight(inner["payloads"], *rest)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (_aten.detach.default, _aten.alias.default, _aten.t.default):
            weight = args[0]
            transposed = weight.transposed != (func is _aten.t.default)
            with torch.inference_mode(weight.is_inference()):  # A view is of its base's kind.
                return cls(weight.payloads, weight.packing, weight.dtype, transposed)
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs.get(argument.name)
                if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):
                    raise RuntimeError(
                        f"{func} cannot change a gathered one-byte weight: reshard the unit, and "
                        "change the sharded parameter"
                    )
        args, kwargs = tree_map_only(cls, values_of, (args, kwargs))
        return func(*args, **kwargs)


def values_of(weight: Tensor, after: Tensor | None = None) -> Tensor:
    """Return a `CodedWeight`'s values, outside autograd, and any other tensor as it is.

    Args:
        after: In backward, the gradient. Without it the compiler would keep forward's values.
    """
    if not isinstance(weight, CodedWeight):
        return weight
    after = None if after is None else after.detach()
    values: Tensor = _decode(weight.payloads, weight.packing, weight.dtype, after)
    return values.t() if weight.transposed else values


@torch.library.custom_op("msamp::decode_weight", mutates_args=())
def _decode(payloads: Tensor, packing: str, dtype: torch.dtype, after: Tensor | None) -> Tensor:
    storage, (rows, columns), device = payloads.untyped_storage(), _shape(packing), payloads.device
    if not storage.nbytes():
        raise RuntimeError("this gathered one-byte weight was freed when its unit was resharded")
    if (exact := vars(storage).get("msamp_values")) is not None:
        if exact.is_cuda:  # They were made on the stream that gathers.
            exact.record_stream(torch.cuda.current_stream(device))
        copy: Tensor = exact[: rows * columns].view(rows, columns).clone()
        return copy
    kernels = backends.backend(device)
    decode, numel = _decoder(kernels, packing, dtype, device)
    values = payloads.new_empty(numel, dtype=dtype)
    decode(kernels.bind([*[None] * FIRST_TENSOR, values], device), payloads, None)
    return values[: rows * columns].view(rows, columns)


@_decode.register_fake
def _(payloads: Tensor, packing: str, dtype: torch.dtype, after: Tensor | None) -> Tensor:
    return payloads.new_empty(_shape(packing), dtype=dtype)


@functools.lru_cache(maxsize=1024)
def _shape(packing: str) -> tuple[int, int]:
    rows, columns = json.loads(packing)[-1]
    return rows, columns


@functools.lru_cache(maxsize=1024)
def _decoder(
    kernels: ModuleType, packing: str, dtype: torch.dtype, device: torch.device
) -> tuple[Kernel, int]:
    """Return one launch that decodes all payloads, given as its scratch, and what it writes."""
    format, block_size, runs, _ = json.loads(packing)
    codec, numel = Codec.on_the_wire(format, block_size), np.repeat(*np.transpose(runs))
    at = np.cumsum(codec.nbytes(numel)) - codec.nbytes(numel)
    source = Operand(SCRATCH, at, CODED, at + codec.scales_at(numel))
    first = np.cumsum(numel) - numel
    target = Operand(FIRST_TENSOR, first * dtype.itemsize, FLOAT_DTYPES.index(dtype))
    table = segments.table(numel, source, target)
    return kernels.load_table(table, Stage(codec), device), int(numel.sum())
