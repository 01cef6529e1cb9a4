"""The `native` back end: the C++ kernels of csrc/, for CPU tensors."""

import importlib
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from msamp._formats import Format
from msamp._kernels.adam import Kind, Launch
from msamp._kernels.backends import addresses_of
from msamp._kernels.coded import Coded
from msamp._kernels.moments import NIBBLES
from msamp._kernels.residuals import most_owed
from msamp._kernels.segments import Column, Kernel, Stage

try:
    # Loaded after torch, so that both use torch's OpenMP runtime.
    _C = importlib.import_module("msamp._kernels._C")
except ImportError as error:
    raise ImportError(
        f"msamp's native library did not load ({error}). Build it with `pip install "
        "./packages/msamp-core` in a checkout, which needs a C++17 compiler, or set "
        "MSAMP_KERNELS=torch to run on the slower reference kernels."
    ) from error

INSTRUCTION_SETS: list[str] = _C.instruction_sets()
instruction_set = INSTRUCTION_SETS[0]

# The enumerators of csrc/kernels.h.
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_FORMATS = {"e4m3": 0, "e5m2": 1, "int8": 2, "e2m1": 3, "int2": 4}
_STORAGES = {torch.float32: 0, torch.float16: 1, torch.uint8: 2, NIBBLES: 3}


def encode(values: Tensor, target: Coded, seed: int | None, keep_scales: bool) -> None:
    _C.encode(*_launch(values), _values(values), _coded(target), seed, keep_scales)


def decode(source: Coded, weight: float, target: Tensor) -> None:
    _C.decode(*_launch(target), _coded(source), weight, _values(target))


def bind(tensors: Sequence[Tensor | None], device: torch.device) -> "array[int]":
    return array("Q", addresses_of(tensors))


def load_table(table: Column, stage: Stage, device: torch.device) -> Kernel:
    table = np.ascontiguousarray(table)
    codec = stage.codec
    settings: tuple[object, ...] = (
        *_format(codec.format),
        codec.block_size or 0,
        codec.width,
        *stage[1:-1],
    )
    settings += most_owed(codec.format), stage.differences
    arguments = table.ctypes.data, len(table), settings

    def transcode(addresses: "array[int]", scratch: Tensor, seed: int | None) -> None:
        memory = addresses.buffer_info()[0], scratch.data_ptr()
        _C.transcode(instruction_set, torch.get_num_threads(), *arguments, *memory, seed)

    vars(transcode)["table"] = table  # The kernel has only its address.
    return transcode


def load_adam(table: Column, kind: Kind) -> Launch:
    kinds = _DTYPES[kind[1]], _DTYPES[kind[2]], _STORAGES[kind[3]], _STORAGES[kind[4]]

    def step(slots: object, due: Tensor) -> None:
        tables = table.ctypes.data, due.data_ptr(), len(table)
        _C.adam(instruction_set, torch.get_num_threads(), *tables, kinds)

    return step


def _launch(tensor: Tensor) -> tuple[str, int, int]:
    # A new thread does not inherit OpenMP's thread count, so every call carries it.
    return instruction_set, torch.get_num_threads(), tensor.numel()


def _address(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if not address:
        raise ValueError(
            f"the native kernels need a tensor's memory, but this {type(tensor).__name__} has none"
        )
    return address


def _values(tensor: Tensor) -> tuple[int, int]:
    return _address(tensor), _DTYPES[tensor.dtype]


def _format(format: Format) -> tuple[int, bool]:
    return _FORMATS[format.name], format.keeps_small


def _coded(coded: Coded) -> tuple[int, ...]:
    codes, scales = coded.codes, coded.scales
    rows = 1, 0, 0
    if codes.dim() == 2:
        rows = len(codes), codes.stride(0), scales.stride(0) * scales.element_size()
    return _address(codes), _address(scales), *rows, *_format(coded.format), coded.span
