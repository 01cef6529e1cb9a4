"""This package's uses of FSDP1's private names."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FullyShardedDataParallel

from msamp._policy.rule import Users
from msamp._wire.guards import outside_compiler
from msamp.fsdp._coded_flat import CodedFlat
from msamp.fsdp._internals import FULL_PARAMETERS, TESTED, require

try:
    from torch.distributed.fsdp._common_utils import HandleTrainingState
    from torch.distributed.fsdp._flat_param import FlatParamHandle
except ImportError as error:
    raise ImportError(f"{error}. {TESTED}") from error


_COMPUTING = HandleTrainingState.FORWARD, HandleTrainingState.BACKWARD_PRE


class FlatEntry(NamedTuple):
    """A parameter in a flat parameter."""

    name: str
    shape: torch.Size
    offset: int
    users: Users
    parameter: Tensor
    """The original one, if FSDP keeps those, and otherwise the flat parameter."""


class FlatHandle(FlatParamHandle):
    """A handle that leaves its gather to `_gather`, and says when that has to be exact."""

    _holds_rounded = False
    _uses_codes = False
    """Whether a `CodedFlat` stands in for the unsharded flat parameter."""
    _views: Sequence[Tensor] = ()

    @property
    def _coded(self) -> CodedFlat | None:
        raise NotImplementedError

    def _gather_coded(self, coded: CodedFlat, shard: Tensor, exact_because: str | None) -> None:
        raise NotImplementedError

    def _gather(self, full: Tensor, shard: Tensor, exact_because: str | None) -> None:
        raise NotImplementedError

    def _before_computing(self) -> None:
        raise NotImplementedError

    def _before_backward(self) -> None:
        raise NotImplementedError

    def prepare_gradient_for_backward(self) -> None:
        super().prepare_gradient_for_backward()
        self._before_backward()

    def unshard(self) -> None:
        computes = self._training_state in _COMPUTING and not self._force_full_precision
        if computes:
            self._before_computing()
        coded = self._coded if computes else None
        if self._uses_codes and coded is None:
            self._free_codes()
        self._uses_codes = coded is not None
        self._unshard_values() if coded is None else self._unshard_codes(coded)

    @outside_compiler
    def _unshard_codes(self, coded: CodedFlat) -> None:
        flat, exact_because = self.flat_param, self._why_exact()
        if not self.needs_unshard():
            super()._free_unsharded_flat_param()
        if not coded.is_gathered or coded.exact_because != exact_because:
            if coded.is_gathered:
                self._device_handle.synchronize()  # Another stream may still read the old weights.
            shard = flat.data if self.is_sharded(flat) else self._master_shard()
            self._gather_coded(coded, shard.to(self._sent_dtype()), exact_because)
        self._use_unsharded_flat_param(coded.placeholder(flat._unpadded_unsharded_size.numel()))
        if not self._use_orig_params and self._training_state != HandleTrainingState.FORWARD:
            self._use_unsharded_views(as_params=False)  # For recomputation, after any checkpoint.

    @property
    def _get_unflat_views(self) -> Any:
        """It hides the attribute of that name, which FSDP has set on the instance."""
        return self._parameters_or_views

    def _parameters_or_views(self, tensor: Tensor | None = None) -> Any:
        if tensor is not None or not self._uses_codes:
            return vars(self)["_get_unflat_views"](tensor)
        if self._training_state == HandleTrainingState.FORWARD and self._coded is not None:
            self._views = self._coded.parameters(self.flat_param)
        return self._views

    def _writeback_orig_params(self) -> bool:
        # Between forward and backward it only checks that the weights lie in the flat parameter.
        skips = self._uses_codes and self._skipped_use_sharded_views
        return not skips and super()._writeback_orig_params()

    def _free_unsharded_flat_param(self) -> None:
        super()._free_unsharded_flat_param()
        self._free_codes()

    @outside_compiler
    def _free_codes(self) -> None:
        if self._uses_codes and self._coded is not None:
            self._coded.free()

    def _has_plain_parameters(self) -> bool:
        """Whether FSDP would give each module a contiguous view, and not a DTensor."""
        flat = self.flat_param
        return all(flat._contiguities) and all(each is None for each in flat._param_extensions)

    def _unshard_values(self) -> None:
        # A forward can leave the unit gathered. FSDP would then show those weights as the full
        # parameters, and write them back over the masters. The other way round, a checkpoint
        # would change the next step.
        rounded = self._why_exact() is None
        if (
            self.uses_sharded_strategy
            and not self.needs_unshard()
            and rounded != self._holds_rounded
        ):
            self._refill(self._why_exact())
        super().unshard()

    def _all_gather_flat_param(self, padded_unsharded_flat_param: Tensor) -> Tensor:
        self._fill(padded_unsharded_flat_param, self.flat_param.data, self._why_exact())
        return padded_unsharded_flat_param

    def _refill(self, exact_because: str | None) -> None:
        self._device_handle.synchronize()  # Another stream may still read the old weights.
        self._fill(self._get_padded_unsharded_flat_param(), self._master_shard(), exact_because)

    def _fill(self, full: Tensor, shard: Tensor, exact_because: str | None) -> None:
        self._gather(full.data, shard, exact_because)
        self._holds_rounded = exact_because is None

    def _why_exact(self) -> str | None:
        summoned = self._training_state == HandleTrainingState.SUMMON_FULL_PARAMS
        return FULL_PARAMETERS if summoned or self._force_full_precision else None

    def _master_shard(self) -> Tensor:
        shard: Tensor = getattr(self.flat_param, "_local_shard", self.flat_param.data)
        return shard.to(self.device)

    def _sent_dtype(self) -> torch.dtype:
        return self._fwd_bwd_param_dtype or self.flat_param.dtype

    def _shard_numel(self) -> int:
        return self.flat_param._sharded_size.numel()

    def _entries(self) -> Iterator[FlatEntry]:
        flat = self.flat_param
        originals = flat._params or [flat] * len(flat._fqns)
        parameters = zip(flat._fqns, flat._shapes, flat._param_infos, originals, strict=True)
        offset = 0
        for numel, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
            if not is_padding:
                name, shape, info, original = next(parameters)
                users = [(info.module, info.param_name)]
                users += [
                    (tie.module, tie.param_name)
                    for tie in flat._shared_param_infos
                    if (tie.prim_module, tie.prim_param_name) == users[0]
                ]
                yield FlatEntry(name, shape, offset, users, original)
            offset += numel


class FlatUnit:
    """One `FullyShardedDataParallel` that has parameters."""

    def __init__(self, wrapper: Any) -> None:
        require(wrapper, "_comm_hook _comm_hook_state")
        self._wrapper, self.handle = wrapper, wrapper._handle
        require(
            self.handle,
            "_all_gather_flat_param _get_padded_unsharded_flat_param _training_state "
            "_force_full_precision _fwd_bwd_param_dtype _device_handle unshard needs_unshard "
            "prepare_gradient_for_backward _get_unflat_views _use_unsharded_flat_param "
            "_use_unsharded_views _writeback_orig_params _skipped_use_sharded_views "
            "_free_unsharded_flat_param _use_orig_params",
        )
        require(
            self.handle.flat_param,
            "_params _fqns _shapes _param_infos _shared_param_infos _numels_with_padding "
            "_is_padding_mask _sharded_size _unpadded_unsharded_size _contiguities "
            "_param_extensions",
        )
        hook = wrapper._comm_hook
        self.is_hooked_by_user = (
            hook is not None and getattr(hook, "__self__", 0) is not self.handle
        )
        self.modules: list[nn.Module] = [i.module for i in self.handle.flat_param._param_infos]
        self.replicas: ProcessGroup | None = None
        if "HYBRID" in wrapper.sharding_strategy.name:
            require(wrapper, "_inter_node_pg")
            self.replicas = wrapper._inter_node_pg

    def set_hook(self, hook: Callable[..., None]) -> None:
        """`register_comm_hook`, which itself refuses nested and hybrid units."""
        self._wrapper._comm_hook, self._wrapper._comm_hook_state = hook, self.replicas

    def restore(self) -> None:
        """Make the unit stock again, with no rounded weights left gathered."""
        handle = self.handle
        if not isinstance(handle, FlatHandle):
            return
        if handle._holds_rounded and not handle.needs_unshard():
            handle._refill(FULL_PARAMETERS)
        handle._free_codes()
        handle._holds_rounded = handle._uses_codes = False
        handle.__class__ = FlatParamHandle  # type: ignore[assignment]
        if not self.is_hooked_by_user:
            self._wrapper._comm_hook = self._wrapper._comm_hook_state = None


def flat_units(model: nn.Module) -> list[FlatUnit]:
    """Return the FSDP1 units in `model`, having checked them for the names that are used here."""
    wrappers = [m for m in model.modules() if isinstance(m, FullyShardedDataParallel)]
    for wrapper in wrappers:
        require(wrapper, "_handle")
    return [FlatUnit(wrapper) for wrapper in wrappers if wrapper._handle]
