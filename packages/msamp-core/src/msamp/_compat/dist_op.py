"""`DistOp`: reductions of tensors that hold raw FP8 codes."""

import contextlib
import functools
import importlib.util
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work

from msamp._compat import raw_codes
from msamp._compat.interception import Fp8Reductions
from msamp._formats import Dtypes, QType, refuse_block_format
from msamp._kernels import backends
from msamp._wire import calls, gate
from msamp._wire.guards import outside_compiler
from msamp.distributed._call import is_outsider, make_call, root_of


class _Switch(threading.local):
    mode: Fp8Reductions | None = None

    def set(self, qtype: QType | None) -> None:
        if self.mode is not None:
            self.mode.__exit__(None, None, None)
        self.mode = None if qtype is None else Fp8Reductions(qtype).__enter__()


_switch = _Switch()
_NATIVE_PATH = getattr(importlib.util.find_spec("msamp._kernels._C"), "origin", None)


class DistOp:
    """Reduces FP8 codes as the numbers that they stand for.

    With an FP8 `qtype`, the tensor (uint8, int8 or that float8 dtype) is reduced in place by SUM,
    AVG, MAX or MIN: in float32, rounded once, saturating, with NaN kept. Any other `qtype` makes
    it torch's own collective.

    Attributes:
        lib: The functions of MS-AMP's library. They do what `enable_fp8` and `disable_fp8` do.
        lib_path: Where the native kernels are, or None if they have not been built.
    """

    lib = types.SimpleNamespace(
        enable_fp8_e4m3=functools.partial(_switch.set, QType.kfloat8_e4m3),
        enable_fp8_e5m2=functools.partial(_switch.set, QType.kfloat8_e5m2),
        disable_fp8=functools.partial(_switch.set, None),
    )
    lib_path: str | None = _NATIVE_PATH

    @staticmethod
    def all_reduce(
        tensor: Tensor,
        qtype: QType,
        op: Any = ReduceOp.SUM,
        group: ProcessGroup | None = None,
        async_op: bool = False,
    ) -> Work | None:
        """Reduce `tensor` on every rank."""
        return _reduce("DistOp.all_reduce", tensor, qtype, None, op, group, async_op)

    @staticmethod
    def reduce(
        tensor: Tensor,
        qtype: QType,
        dst: int,
        op: Any = ReduceOp.SUM,
        group: ProcessGroup | None = None,
        async_op: bool = False,
    ) -> Work | None:
        """Reduce into the tensor of global rank `dst`. The other ranks' tensors do not change."""
        if dst is None:
            raise ValueError("DistOp.reduce expects dst to be a rank, but got None")
        return _reduce("DistOp.reduce", tensor, qtype, dst, op, group, async_op)

    @staticmethod
    def enable_fp8(qtype: QType) -> None:
        """Make torch.distributed's reductions treat byte tensors as `qtype`, in this thread.

        That covers `all_reduce`, `reduce` and reduce-scatter, until `disable_fp8`. Meanwhile every
        torch operator of the thread passes through Python, so keep it around the collectives.
        """
        if not Dtypes.is_fp8_qtype(qtype):
            raise RuntimeError(f"enable_fp8 expects an FP8 qtype, but got {qtype!r}")
        _switch.set(qtype)

    @staticmethod
    def disable_fp8() -> None:
        """Undo `enable_fp8`, if it is in force."""
        _switch.set(None)

    @staticmethod
    @contextlib.contextmanager
    def fp8(qtype: QType) -> Iterator[None]:
        """`enable_fp8` for a `with` block. Afterwards the earlier state holds again."""
        before = _switch.mode.qtype if _switch.mode else None
        DistOp.enable_fp8(qtype)
        try:
            yield
        finally:
            _switch.set(before)

    @staticmethod
    def load_dist_lib() -> None:
        """Load the native kernels now, or raise an ImportError that says how to build them."""
        if DistOp.lib_path != _NATIVE_PATH:
            raise RuntimeError(
                f"cannot load DistOp.lib_path={DistOp.lib_path!r}: msamp uses only its own "
                f"kernels, which are at {_NATIVE_PATH}"
            )
        backends.load("native")


@outside_compiler
def _reduce(
    name: str, tensor: Tensor, qtype: QType, dst: int | None, op: Any, group: Any, async_op: bool
) -> Work | None:
    refuse_block_format(name, qtype, "raw codes have no scales, so use msamp.distributed")
    if is_outsider(group, name):
        return None
    call = make_call(name, group, gate.Exact(reason="not an FP8 qtype"), async_op)
    root = None if dst is None else root_of(call, "dst", dst)
    if Dtypes.is_fp8_qtype(qtype):
        return raw_codes.reduce(call, [tensor], qtype, op, root)
    if dst is None and isinstance(tensor, Tensor) and tensor.is_contiguous():
        work: Work | None = dist.all_reduce(tensor, op, call.group, async_op)
        return work
    # Gloo's reduce leaves partial sums on the other ranks, and it mishandles strided tensors.
    return calls.all_reduce(call, [tensor], op, dst=root)
