"""The fronts of `msamp.enable` that `msamp.fsdp` shows."""

from typing import Any, TypeVar

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from msamp._formats import Recipe, refuse_feedback
from msamp._policy.patterns import Patterns
from msamp._policy.switch import Switch
from msamp._switch.enable import checked_switch, put_on
from msamp.fsdp._flat import FP8FlatParamHandle
from msamp.fsdp._fsdp1_internals import flat_units
from msamp.fsdp._fsdp2_internals import sharded_units
from msamp.nn import LinearReplacer
from msamp.nn._linear import Gemm
from msamp.nn._replace import Exclude

_Model = TypeVar("_Model", bound=nn.Module)


def enable_fp8(
    model: _Model, recipe: Recipe = Recipe(), *, exclude_traffic: Patterns = None
) -> _Model:
    """`msamp.enable` for a model that `fully_shard` has sharded. It returns `model`.

    Call it on every rank, after `fully_shard` and between steps. If it refuses, nothing has
    changed. `exclude_traffic` names parameters or modules whose traffic stays exact.
    """
    switch = checked_switch("enable_fp8", model, Switch(recipe, patterns=exclude_traffic))
    units = sharded_units(model)
    if not units:
        raise ValueError(
            f"enable_fp8 expects a model that fully_shard has sharded, but {type(model).__name__} "
            "has no such parameters. For FSDP1, wrap with FP8FullyShardedDataParallel"
        )
    if any(unit.has_custom_collectives for unit in units):
        raise ValueError(
            "enable_fp8 would replace this model's custom all-gather or reduce-scatter"
        )
    put_on(model, switch).apply()
    return model


class FP8FullyShardedDataParallel(FullyShardedDataParallel):
    """`FullyShardedDataParallel` with `msamp.enable`, for this unit and all those inside it.

    It takes FSDP's arguments, `recipe`, and `exclude_traffic`, which names parameters or modules
    whose traffic stays exact. An inner unit that is switched on already keeps its recipe.
    """

    __module__ = "msamp.fsdp"

    def __init__(
        self,
        module: nn.Module,
        *args: Any,
        recipe: Recipe = Recipe(),
        exclude_traffic: Patterns = None,
        **kwargs: Any,
    ) -> None:
        switch = Switch(recipe, patterns=exclude_traffic, keeps_inner=True)
        checked_switch("FP8FullyShardedDataParallel", module, switch)
        refuse_feedback("FSDP1", recipe)
        if any(unit.is_hooked_by_user for unit in flat_units(module)):
            raise ValueError(
                "FP8FullyShardedDataParallel reduces the gradients itself, but an FSDP unit inside "
                "this module has a communication hook"
            )
        super().__init__(module, *args, **kwargs)
        put_on(self, switch).apply()

    @property
    def fp8_handles(self) -> list[FP8FlatParamHandle]:
        """The handle of each unit that has parameters, from the outside in."""
        return [unit.handle for unit in flat_units(self)]


class FsdpReplacer:
    """Prepares a model for `FP8FullyShardedDataParallel` or `fully_shard`."""

    __module__ = "msamp.fsdp"

    @staticmethod
    def replace(
        model: _Model, *, gemm: Gemm = "auto", exclude: Exclude = None, include_head: bool = False
    ) -> _Model:
        """`LinearReplacer.replace`, with no change of dtype: FSDP wants one for a whole unit."""
        return LinearReplacer.replace(model, gemm=gemm, exclude=exclude, include_head=include_head)
