"""`FP8Group`: a stand-in for a process group that sends FP8."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work

from msamp import _stats
from msamp._formats import Recipe, check_recipe
from msamp.distributed import _collectives, _ops, sharded
from msamp.distributed._call import Call, GroupProxy, real_group


class FP8Group(GroupProxy):
    """Pass it as `group=` to torch.distributed's functions, to send their traffic as FP8.

    Floating SUM and AVG reductions, all-gathers and all-to-alls go as FP8, in their list and
    coalesced forms too. Everything else is exact. It hashes and compares as the real group, and has
    its attributes.

    It cannot tell training from a checkpoint, or activations from a loss. Give it only to code
    whose every such call may be rounded: never to FSDP, or to a cross entropy. It only acts where
    Python calls the group. C++ code such as DDP's reducer refuses it, and whatever finds a group by
    its name (DeviceMesh, functional and compiled collectives) reaches the real one.

    Args:
        group: The real group. None: the default one.
        recipe: How to round.
        kind: The name of its traffic in `msamp.stats()`. By default, each collective's own.
    """

    def __init__(
        self, group: ProcessGroup | None, recipe: Recipe = Recipe(), *, kind: str | None = None
    ) -> None:
        check_recipe(recipe)
        super().__init__(real_group(group))
        self.recipe = recipe
        self._kind = kind
        self._backend_is_coalescing = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return ProcessGroup  # torch's object collectives check with isinstance.

    def __getattr__(self, name: str) -> Any:
        if name == "_group":  # Only while being copied or unpickled.
            raise AttributeError(name)
        return getattr(self._group, name)

    def __hash__(self) -> int:
        return hash(self._group)

    def __eq__(self, other: object) -> bool:
        return self._group is (other._group if isinstance(other, GroupProxy) else other)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FP8Group":
        return self

    def __repr__(self) -> str:
        return f"FP8Group({self._group!r}, {self.recipe})"

    # What follows are ProcessGroup's methods, as torch.distributed's functions call them.

    def allreduce(self, tensors: Tensor | Sequence[Tensor], opts: Any = None) -> Work | None:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if _premultiplies(opts):
            return self._exact("allreduce", "op PREMUL_SUM", tensors)(tensors, opts)
        if len(tensors) == 1:
            return _collectives.launch_reduce(
                self._call("all_reduce"), tensors[0], _op(opts), None, True
            )
        return sharded.all_reduce(tensors, _op(opts), **self._settings("all_reduce"))

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work | None:
        if _premultiplies(opts):
            return self._exact("allreduce_coalesced", "op PREMUL_SUM", tensors)(tensors, opts)
        return sharded.all_reduce(tensors, _op(opts), **self._settings("all_reduce"))

    def reduce(self, tensors: Sequence[Tensor], opts: Any) -> Work | None:
        if _premultiplies(opts):
            return self._exact("reduce", "op PREMUL_SUM", tensors)(tensors, opts)
        call = self._call("reduce")
        (tensor,) = tensors
        return _collectives.launch_reduce(
            call, tensor, _op(opts), call.root("dst", None, opts.rootRank), True
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return _collectives.launch_all_gather(
            self._call("all_gather_into_tensor"), output, input, True
        )

    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        return _last([self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)])

    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        return self.allgather_coalesced(list(zip(*outputs, strict=True)), inputs)

    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        return sharded.all_gather(outputs, inputs, **self._settings("all_gather_into_tensor"))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        if _premultiplies(opts):
            return self._exact("_reduce_scatter_base", "op PREMUL_SUM", [input])(
                output, input, opts
            )
        return _collectives.launch_reduce_scatter(
            self._call("reduce_scatter_tensor"), output, input, _op(opts), True
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        return _last(
            [self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, inputs, strict=True)]
        )

    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work | None:
        if _premultiplies(opts):
            return self._exact("reduce_scatter", "op PREMUL_SUM", inputs[0])(outputs, inputs, opts)
        by_owner = list(zip(*inputs, strict=True))
        return sharded.reduce_scatter(
            outputs, by_owner, _op(opts), **self._settings("reduce_scatter_tensor")
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work | None:
        call = self._call("all_to_all_single")
        return _collectives.launch_all_to_all_single(
            call, output, input, output_split_sizes, input_split_sizes, True
        )

    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        call = self._call("all_to_all_single")
        sources = [call.reads(tensor, "input_tensor_list") for tensor in inputs]
        targets = [call.writes(tensor, "output_tensor_list") for tensor in outputs]
        return _collectives.launch_all_to_all(call, targets, sources, list(outputs), True)

    # The names of torch 2.12 and older.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def broadcast(self, tensors: Sequence[Tensor], *args: Any) -> Work:
        return self._exact("broadcast", "FP8Group.broadcast", tensors)(tensors, *args)

    def send(self, tensors: Sequence[Tensor], *args: Any) -> Work:
        return self._exact("send", "FP8Group.send", tensors)(tensors, *args)

    def gather(self, outputs: Any, inputs: Sequence[Tensor], *args: Any) -> Work:
        return self._exact("gather", "FP8Group.gather", inputs)(outputs, inputs, *args)

    def scatter(self, outputs: Sequence[Tensor], *args: Any) -> Work:
        return self._exact("scatter", "FP8Group.scatter", outputs)(outputs, *args)

    def _start_coalescing(self, device: Any) -> None:
        self._group._start_coalescing(device)
        self._backend_is_coalescing = True

    def _end_coalescing(self, device: Any) -> Work:
        self._backend_is_coalescing = False
        return self._group._end_coalescing(device)

    def _for_fp8(self) -> ProcessGroup:
        if self._backend_is_coalescing:  # It would hold back phase one, which phase two needs.
            raise ValueError(
                "an FP8Group batches its own messages: coalesce on it without a device"
            )
        return self._group

    def _call(self, name: str) -> Call:
        return Call(name, self._for_fp8(), self.recipe, self._kind)

    def _settings(self, name: str) -> dict[str, Any]:
        kind = self._kind or name
        return {"group": self._for_fp8(), "async_op": True, "recipe": self.recipe, "kind": kind}

    def _exact(
        self, method: str, because: str, tensors: Tensor | Sequence[Tensor]
    ) -> Callable[..., Work]:
        """Count a call of the real group, whose bytes are not known, and return its method."""
        numel = tensors.numel() if isinstance(tensors, Tensor) else sum(t.numel() for t in tensors)
        _stats.record(self._kind or method, 0, 0, {because: numel})
        real: Callable[..., Work] = getattr(self._group, method)
        return real


def _op(opts: Any) -> Any:
    return ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _premultiplies(opts: Any) -> bool:
    return _ops.op_name(_op(opts)) == "PREMUL_SUM"


def _last(works: Sequence[Work | None]) -> Work | None:
    """A group's collectives finish in order, and fail together, so the last work stands for all."""
    return works[-1] if works else None
