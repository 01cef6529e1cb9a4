"""This package's uses of FSDP2's private names."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule

from msamp._policy.evaluation import Part
from msamp._policy.exact import suspended
from msamp._policy.rule import Decision, Users
from msamp._policy.switch import Switch
from msamp._wire.guards import is_in_backward
from msamp.fsdp._internals import TESTED, require

try:
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
        DefaultAllGather,
        DefaultReduceScatter,
    )
    from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
except ImportError as error:
    raise ImportError(f"{error}. {TESTED}") from error


class Keeper(Protocol):
    """Holds a gathered weight in a form of its own."""

    def send(self, shard: Tensor) -> Tensor:
        """Take this rank's values, and return the bytes that stand for them in FSDP's buffer."""

    def weight(self, gathered: Tensor) -> Tensor:
        """Return the weight, given all ranks' bytes. FSDP frees and refills those in place."""

    def release(self) -> None:
        """The unit is resharded."""


class _KeptParam(FSDPParam):
    keeper: Keeper
    compute_dtype: torch.dtype

    def init_dtype_attrs(self, *args: Any, **kwargs: Any) -> None:
        super().init_dtype_attrs(*args, **kwargs)
        # With a param_dtype, FSDP would cast the shard itself and not ask for all_gather_inputs.
        self.compute_dtype, self.param_dtype = self.param_dtype or self.orig_dtype, None

    @property
    def all_gather_inputs(self) -> list[Tensor]:
        shard = self._sharded_param_data.detach()
        return [self.keeper.send(shard.to(self.device, self.compute_dtype, True, copy=True))]

    def init_unsharded_param(self) -> None:
        if not hasattr(self, "_unsharded_param"):
            weight = self.keeper.weight(self.all_gather_outputs[0])
            self._unsharded_param = nn.Parameter(weight, self.sharded_param.requires_grad)

    def free_unsharded_param(self) -> None:
        super().free_unsharded_param()
        self.keeper.release()


class _SelfGatheringParam(FSDPParam):
    """Its tensor subclass decides what is gathered, as torchao's float8 weights do."""

    sent: list[tuple[int, torch.dtype]]

    @property
    def all_gather_inputs(self) -> list[Tensor]:
        inputs: list[Tensor] = super().all_gather_inputs
        self.sent = [(tensor.numel(), tensor.dtype) for tensor in inputs]
        return inputs


class ShardedParameter:
    """A parameter of a `fully_shard` unit."""

    def __init__(self, param: Any) -> None:
        require(
            param,
            "_module_info _orig_size _sharded_param_data _sharded_local_tensor sharded_param "
            "padded_sharded_param_size fsdp_placement is_dtensor unsharded_accumulated_grad "
            "all_gather_inputs all_gather_outputs init_dtype_attrs init_unsharded_param "
            "free_unsharded_param",
        )
        self._param, info = param, param._module_info
        self.users: Users = [
            (info.module, info.param_name),
            *zip(info.shared_modules, info.shared_param_names, strict=True),
        ]
        self.name = ""
        """In the model that is switched on."""
        self.shape: torch.Size = param._orig_size
        self.shard_numel: int = param.padded_sharded_param_size.numel()
        self.has_own_gather = hasattr(param._sharded_local_tensor, "fsdp_pre_all_gather")
        self.is_cut_by_rows = param.fsdp_placement.dim == 0 and not param.is_dtensor
        self.master_dtype: torch.dtype = param.sharded_param.dtype

    @property
    def dtype(self) -> torch.dtype:
        """What it is gathered in, unless it is kept. FSDP decides that at the first forward."""
        dtype: torch.dtype = self._param.param_dtype or self._param.orig_dtype
        return dtype

    @property
    def own_gather(self) -> list[tuple[int, torch.dtype]]:
        """After `follow_own_gather`: the size and dtype of each tensor that it has just sent."""
        sent: list[tuple[int, torch.dtype]] = self._param.sent
        return sent

    def is_trained(self) -> bool:
        return bool(self._param.sharded_param.requires_grad)

    def follow_own_gather(self) -> None:
        self._param.__class__ = _SelfGatheringParam

    def keep_with(self, keeper: Keeper) -> None:
        self._forget_gathered()
        self._param.__class__ = _KeptParam
        self._param.keeper = keeper

    def restore(self) -> None:
        if vars(self._param).pop("keeper", None) is not None:
            self._forget_gathered()
        self._param.__class__ = FSDPParam

    def _forget_gathered(self) -> None:
        """FSDP reuses the tensors of its first gather. A gradient may be waiting on them."""
        param = self._param
        param.all_gather_outputs = []
        waiting = getattr(vars(param).pop("_unsharded_param", None), "grad", None)
        if waiting is not None:
            earlier = param.unsharded_accumulated_grad
            param.unsharded_accumulated_grad = waiting if earlier is None else earlier + waiting

    @property
    def has_gradient_hooks(self) -> bool:
        return bool(self._param.sharded_param._post_accumulate_grad_hooks)

    def add_to_gradient(self, padded: Tensor) -> None:
        gradient = self._param.sharded_param.grad._local_tensor
        gradient += padded[: gradient.numel()].view(gradient.shape).to(gradient.dtype)

    def will_be_reduced(self, even_if_unused: bool) -> bool:
        weight = getattr(self._param, "_unsharded_param", None)
        return weight is not None and (
            weight.grad is not None
            or self._param.unsharded_accumulated_grad is not None
            or (even_if_unused and weight.requires_grad)
        )


class _Group(FSDPParamGroup):
    unit: "ShardedUnit"
    replicas: Callable[[ProcessGroup], Any]
    was_suspended = False

    def unshard(self, async_op: bool = False) -> None:
        # The root stays gathered after a forward, which may have been exact where this is not.
        if self._training_state != TrainingState.IDLE or async_op:
            self.unit.evaluation.follow()
        is_suspended = (self.unit.why_suspended() or self.unit.evaluation.reason) is not None
        is_read = self.unit.is_idle and not async_op and self.unit.holds_rounded
        if is_read or is_suspended != self.was_suspended:
            self.wait_for_unshard()
            self._to_sharded()
        self.was_suspended = is_suspended
        super().unshard(async_op)

    def post_backward(self, *unused: Any) -> None:
        # The reduction's buffer leaves out parameters with no gradient, and does not say which.
        even_if_unused = getattr(self, "reduce_scatter_unused_params", False)
        self.unit.reduced = [p for p in self.unit.parameters if p.will_be_reduced(even_if_unused)]
        super().post_backward(*unused)

    def finalize_backward(self) -> None:
        self.unit.finish_reductions()
        super().finalize_backward()

    @property
    def _all_reduce_process_group(self) -> Any:
        return self.replicas(super()._all_reduce_process_group)


class ShardedUnit:
    """The parameters that `fully_shard` gathers and reduces together."""

    def __init__(self, group: Any) -> None:
        require(
            group,
            "fsdp_params mesh_info post_backward gradient_divide_factor is_sharded_post_forward "
            "_all_gather_comm _reduce_scatter_comm _all_reduce_process_group _training_state "
            "_use_post_forward_mesh _to_sharded _init_mp_dtypes finalize_backward "
            "_all_reduce_hook comm_ctx",
        )
        self._group = group
        self.parameters = [ShardedParameter(param) for param in group.fsdp_params]
        self.reduced: list[ShardedParameter] = []
        """The parameters in the reduction that is under way."""
        self.shards: int = getattr(group.mesh_info, "shard_mesh_size", 1)
        self.device: torch.device = group.device
        self.modules = {module for p in self.parameters for module, _ in p.users}
        self.has_replicas = hasattr(group.mesh_info, "replicate_mesh_size")
        earlier = group.unit if isinstance(group, _Group) else None
        self.switch: Switch | None = earlier.switch if earlier else None
        self.decisions: dict[ShardedParameter, Decision] = earlier.decisions if earlier else {}
        self.evaluation: Part
        self.finish_reductions: Callable[[], None] = lambda: None
        self.holds_rounded = False
        """Whether the last gather was for computing, and not exact."""
        self.shard_group: Any = getattr(group.mesh_info, "shard_process_group", None)
        self.replica_group: Any = getattr(group.mesh_info, "replicate_process_group", None)
        self.has_custom_collectives = earlier is None and not (
            type(group._all_gather_comm) is DefaultAllGather
            and type(group._reduce_scatter_comm) is DefaultReduceScatter
        )
        self.reshards_to_fewer_ranks: bool = group._use_post_forward_mesh

    @property
    def is_on_fewer_ranks(self) -> bool:
        """Whether the shards are those of `reshard_after_forward=n`, cut from gathered weights."""
        return bool(self._group.is_sharded_post_forward)

    @property
    def is_idle(self) -> bool:
        """Whether it is the user who gathers, and not a forward or a backward."""
        in_backward = is_in_backward()
        return self._group._training_state == TrainingState.IDLE and not in_backward

    @property
    def divide_factor(self) -> float:
        return float(self._group.gradient_divide_factor)

    @property
    def only_stores_gradients(self) -> bool:
        """Whether nothing reads a reduction's results before backward ends."""
        is_read = self.has_replicas or self._group._all_reduce_hook is not None
        return not (is_read or any(parameter.has_gradient_hooks for parameter in self.reduced))

    def on_copy_in_stream(self) -> contextlib.AbstractContextManager[object]:
        """Leave FSDP's stream for gathers, which waits for the last one, for that of the inputs."""
        streams, module = self._group.comm_ctx, self._group.device_handle
        if module.current_stream() != getattr(streams, "all_gather_stream", None):
            return contextlib.nullcontext()
        return module.stream(streams.all_gather_copy_in_stream)  # type: ignore[no-any-return]

    def why_suspended(self) -> str | None:
        return suspended(self.modules)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Make the unit stock and sharded, for the block to change it."""
        group = self._group
        group.wait_for_unshard()
        group._to_sharded()
        if isinstance(group, _Group):
            group.__class__ = FSDPParamGroup  # type: ignore[assignment]
            del group.unit, group.replicas
            group._all_gather_comm = DefaultAllGather()
            group._reduce_scatter_comm = DefaultReduceScatter()
            for parameter in self.parameters:
                parameter.restore()
        yield
        if hasattr(group.fsdp_params[0], "orig_dtype"):  # FSDP has chosen the dtypes already.
            group._init_mp_dtypes()
        if group._training_state == TrainingState.FORWARD:
            group.unshard()
            group.wait_for_unshard()

    def set_collectives(
        self,
        all_gather: object | None,
        reduce_scatter: object | None,
        replicas: Callable[[ProcessGroup], object],
    ) -> None:
        """`replicas` turns HSDP's group into what `torch.distributed.all_reduce` is called with."""
        group = self._group
        group.__class__ = _Group
        group.unit, group.replicas = self, replicas
        # The public setters refuse a module whose parameters are on several meshes.
        group._all_gather_comm = all_gather or group._all_gather_comm
        group._reduce_scatter_comm = reduce_scatter or group._reduce_scatter_comm


def sharded_units(model: nn.Module) -> list[ShardedUnit]:
    """Return the FSDP2 units in `model`, having checked them for the names that are used here."""
    groups: dict[object, None] = {}  # Modules that were sharded as a list share theirs.
    for module in model.modules():
        if isinstance(module, FSDPModule):
            require(module, "_get_fsdp_state")
            state = module._get_fsdp_state()
            if hasattr(state, "_fsdp_param_groups"):
                groups |= dict.fromkeys(state._fsdp_param_groups)
            else:
                require(state, "_fsdp_param_group")
                groups[state._fsdp_param_group] = None
    return [ShardedUnit(group) for group in groups if group is not None]
