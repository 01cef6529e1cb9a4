"""`FP8Group`: a stand-in for a process group that rounds what it sends."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work, device_mesh

from msamp import _stats
from msamp._formats import Recipe, check_recipe, refuse_feedback
from msamp._wire import calls, gate
from msamp._wire.calls import Call, GroupProxy, check_tensors, real_group
from msamp._wire.guards import outside_compiler
from msamp._wire.running import torch_groups
from msamp.distributed import _collectives, sharded
from msamp.distributed._call import by_rows, make_call, root_of


class FP8Group(GroupProxy):
    """Pass it as `group=` to torch.distributed's functions, to round their traffic.

    Floating SUM and AVG reductions, all-gathers and all-to-alls are rounded, in their list and
    coalesced forms too. Everything else is exact. It hashes and compares as the real group, and has
    its attributes.

    A block never crosses a tensor's last dimension, so that no token changes another.

    It cannot tell training from a checkpoint, or activations from a loss. Give it only to code
    whose every such call may be rounded: never to FSDP, or to a cross entropy. It only acts where
    Python calls the group. DDP's reducer and DeviceMesh refuse it. Functional and compiled
    collectives find a group by its name, and so reach the real one.

    Args:
        group: The real group. None: the default one.
        recipe: How to round.
        kind: The name of its traffic in `msamp.stats()`. By default, each collective's own.

    Attributes:
        finishes_at_wait: Set it if all ranks wait for each asynchronous call on this group at the
            same point. On a GPU, what follows a transfer is then queued at `wait()`, which keeps it
            from blocking later kernels under CUDA_DEVICE_MAX_CONNECTIONS=1.
        exact_if: Called before each collective. If it returns a reason, as it must on all ranks
            alike, that one is exact.
    """

    def __init__(
        self, group: ProcessGroup | None, recipe: Recipe = Recipe(), *, kind: str | None = None
    ) -> None:
        check_recipe(recipe)
        refuse_feedback("FP8Group", recipe)
        self._group, self.recipe, self._kind = real_group(group), recipe, kind
        self._backend_is_coalescing = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return ProcessGroup  # torch's object collectives check with isinstance.

    def __getattr__(self, name: str) -> Any:
        if name == "_group":  # Only while being copied or unpickled.
            raise AttributeError(name)
        if name == "group_name" and sys._getframe(1).f_globals["__name__"] == device_mesh.__name__:
            raise TypeError(
                "a DeviceMesh finds its groups by name, so it would pass over an FP8Group. Give it "
                "the real group, and use ColwiseParallel, RowwiseParallel and PrepareModuleInput "
                "from msamp.distributed.tensor_parallel, or msamp.enable(model) for FSDP"
            )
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

    @outside_compiler
    def allreduce(self, tensors: Tensor | Sequence[Tensor], opts: Any = None) -> Work | None:
        return self._all_reduce(
            "allreduce", [tensors] if isinstance(tensors, Tensor) else tensors, opts
        )

    @outside_compiler
    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work | None:
        return self._all_reduce("allreduce_coalesced", tensors, opts)

    @outside_compiler
    def reduce(self, tensors: Sequence[Tensor], opts: Any) -> Work | None:
        if _premultiplies(opts):
            return self._exact("reduce", "op PREMUL_SUM", tensors)(tensors, opts)
        call = by_rows(self._call("reduce", *tensors), tensors)
        return calls.all_reduce(
            call, tensors, op_of(opts), dst=root_of(call, "dst", None, opts.rootRank)
        )

    @outside_compiler
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return _collectives.gather_one(self._call("all_gather_into_tensor", input), output, input)

    @outside_compiler
    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        return _last([self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)])

    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        return self.allgather_coalesced(list(zip(*outputs, strict=True)), inputs)

    @outside_compiler
    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        call = by_rows(
            self._call("all_gather_into_tensor", *inputs), [t for own in outputs for t in own]
        )
        return sharded._all_gather(call, outputs, inputs)

    @outside_compiler
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        if _premultiplies(opts):
            return self._exact("_reduce_scatter_base", "op PREMUL_SUM", [input])(
                output, input, opts
            )
        call = self._call("reduce_scatter_tensor", input)
        return _collectives.reduce_scatter_one(call, output, input, op_of(opts))

    @outside_compiler
    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        return _last(
            [self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, inputs, strict=True)]
        )

    @outside_compiler
    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work | None:
        if _premultiplies(opts):
            return self._exact("reduce_scatter", "op PREMUL_SUM", inputs[0])(outputs, inputs, opts)
        by_owner = list(zip(*inputs, strict=True))
        call = by_rows(
            self._call("reduce_scatter_tensor", *outputs), [t for own in inputs for t in own]
        )
        return sharded._reduce_scatter(call, outputs, by_owner, op_of(opts))

    @outside_compiler
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work | None:
        call = self._call("all_to_all_single", input)
        return _collectives.all_to_all_one(
            call, output, input, output_split_sizes, input_split_sizes
        )

    @outside_compiler
    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        call = self._call("all_to_all_single", *inputs)
        check_tensors(call.name, [*inputs, *outputs])
        receives, sends = ([tensor.numel() for tensor in each] for each in (outputs, inputs))
        return calls.all_to_all(call, outputs, inputs, receives, sends, by_rows=True)

    # The names of torch 2.12 and older.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def broadcast(self, tensors: Sequence[Tensor], *args: Any) -> Work:
        return self._exact("broadcast", "FP8Group.broadcast", tensors)(tensors, *args)

    def send(self, tensors: Sequence[Tensor], *args: Any) -> Work:
        self._refuse_a_batch(tensors[0])
        return self._exact("send", "FP8Group.send", tensors)(tensors, *args)

    def recv(self, tensors: list[Tensor], *args: Any) -> Work:
        self._refuse_a_batch(tensors[0])
        return self._group.recv(tensors, *args)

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

    def _refuse_a_batch(self, tensor: Tensor) -> None:
        if torch_groups.is_called_by("batch_isend_irecv") and torch_groups.batches_sends(
            self._group, tensor.device
        ):
            raise ValueError(
                "torch does not batch sends on an FP8Group, so batch_isend_irecv could deadlock. "
                "Give it the real group, or use msamp.distributed.batch_isend_irecv"
            )

    def _all_reduce(self, method: str, tensors: Sequence[Tensor], opts: Any) -> Work | None:
        if _premultiplies(opts):
            return self._exact(method, "op PREMUL_SUM", tensors)(tensors, opts)
        call = self._call("all_reduce", *tensors)
        check_tensors(call.name, tensors)
        # One call has one width. Rows that blocks divide can go with any flat tensor.
        block, alike = self.recipe.block_size, dict[int, list[Tensor]]()
        for tensor in tensors:
            width = tensor.shape[-1] if tensor.dim() > 1 else 0
            alike.setdefault(0 if block and width % block == 0 else width, []).append(tensor)
        works = [
            calls.all_reduce(
                by_rows(call, each) if width else call, each, op_of(opts), results=list(tensors)
            )
            for width, each in (alike or {0: []}).items()
        ]
        return _last(works)

    def _call(self, name: str, *tensors: Tensor) -> Call:
        if self._backend_is_coalescing:  # It would hold back phase one, which phase two needs.
            raise ValueError(
                "an FP8Group batches its own messages: coalesce on it without a device"
            )
        return make_call(name, self, self.recipe, True, self._kind, of_activations=True)

    def _exact(
        self, method: str, because: str, tensors: Tensor | Sequence[Tensor]
    ) -> Callable[..., Work]:
        """Count a call of the real group, whose bytes are not known, and return its method."""
        numel = tensors.numel() if isinstance(tensors, Tensor) else sum(t.numel() for t in tensors)
        _stats.record(self._kind or method, 0, 0, {because: numel})
        real: Callable[..., Work] = getattr(self._group, method)
        return real


class RowGroup(FP8Group):
    """An `FP8Group` for tokens, in the recipe's forward format.

    Vectors, such as routing probabilities, stay exact.

    Args:
        widths: If given, only tensors whose last dimension has one of these sizes are rounded.
    """

    __module__ = "msamp.distributed.activations"

    def __init__(
        self,
        group: ProcessGroup | None,
        recipe: Recipe = Recipe(),
        *,
        kind: str,
        widths: Collection[int] | None = None,
    ) -> None:
        check_recipe(recipe)
        super().__init__(group, recipe.for_forward(), kind=kind)
        self._widths = widths

    def _call(self, name: str, *tensors: Tensor) -> Call:
        call = super()._call(name)
        check_tensors(name, tensors)
        for tensor in filter(Tensor.is_floating_point, tensors):
            if tensor.dim() < 2:
                return call._replace(recipe=gate.Exact(reason=gate.VECTOR))
            if self._widths is not None and tensor.shape[-1] not in self._widths:
                return call._replace(recipe=gate.Exact(reason="not tokens"))
        return call


def op_of(opts: Any) -> Any:
    return ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _premultiplies(opts: Any) -> bool:
    return calls.operator(op_of(opts)) == "PREMUL_SUM"


def _last(works: Sequence[Work | None]) -> Work | None:
    """A group's collectives finish in order, and fail together, so the last work stands for all."""
    return works[-1] if works else None
