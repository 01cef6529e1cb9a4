"""The dispatch mode behind `DistOp.enable_fp8`, and its uses of torch's private names.

torch.distributed's functions reach the dispatcher as `c10d` operators, and a dispatch mode sees
those in its own thread only. So nothing is patched.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work
from torch.utils._python_dispatch import TorchDispatchMode

from msamp._compat import raw_codes
from msamp._formats import QType
from msamp._wire.calls import Call
from msamp.distributed._call import make_call

_REDUCTIONS = ("c10d::allreduce_", "c10d::allreduce_coalesced_", "c10d::reduce_")
_SCATTERS = (
    "c10d::reduce_scatter_",
    "c10d::_reduce_scatter_base_",
    "c10d::reduce_scatter_tensor_coalesced_",
)


class Fp8Reductions(TorchDispatchMode):
    """Sends the reductions of byte tensors to `raw_codes`, and lets all else pass."""

    def __init__(self, qtype: QType) -> None:
        super().__init__()
        self.qtype = qtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.name()
        if (
            name not in _REDUCTIONS + _SCATTERS
            or _listed(args[0])[0].dtype not in raw_codes.CODE_DTYPES
        ):
            return func(*args, **(kwargs or {}))
        outputs = _listed(args[0])
        if name in _REDUCTIONS:
            call, op = _unbox(*args[1:3])
            dst = args[3] if name == "c10d::reduce_" else None
            work = raw_codes.reduce(call, outputs, self.qtype, op, dst)
        else:
            # The group's collectives finish in order, so the last work stands for all.
            for output, inputs in zip(outputs, _listed(args[1]), strict=True):
                call, op = _unbox(*args[2:4])
                work = raw_codes.reduce_scatter(call, output, _listed(inputs), self.qtype, op)
        return _box(work) if len(func._schema.returns) == 1 else (args[0], _box(work))


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _unbox(group: Any, op: Any) -> tuple[Call, ReduceOp.RedOpType]:
    call = make_call("DistOp.enable_fp8", ProcessGroup.unbox(group), async_op=True)
    return call, ReduceOp.RedOpType(op.op())


def _box(work: Work | None) -> Any:
    assert work is not None
    # An error counts as one in C++ only once a callback has raised it.
    future = work.get_future().then(lambda done: done.value())
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
