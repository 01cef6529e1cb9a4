"""torch's styles of tensor parallelism, with activations and their gradients rounded on the wire.

Each takes the arguments of torch's, and a `recipe`, whose forward format it uses. Parameters are
the same DTensors, so checkpoints, `full_tensor()` and the parallel loss stay exact. So does a
module in eval mode.
"""

import copy
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, parallel

from msamp._formats import Recipe, check_recipe
from msamp._policy.evaluation import Strangers, mode_of
from msamp.distributed._redistribute import as_text, redistribute

__all__ = ["ColwiseParallel", "PrepareModuleInput", "RowwiseParallel"]


class _WithRecipe:
    _module: nn.Module

    def __init__(self, *, recipe: Recipe = Recipe(), **options: Any) -> None:
        check_recipe(recipe)
        super().__init__(**options)
        self._recipe = as_text(recipe)

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        """One style may serve many modules, and torch's hooks are not all told which."""
        own = copy.copy(self)
        own._module = module
        if device_mesh.ndim == 1 and any(True for _ in module.parameters()):
            Strangers.on(device_mesh.get_group()).modules.add(module)
        applied: nn.Module = super(_WithRecipe, own)._apply(module, device_mesh)  # type: ignore[misc]
        return applied

    def _prepared(
        self, x: Tensor, mesh: Any, layout: Placement, desired: Placement, mode: int
    ) -> DTensor:
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, (layout,), run_check=False)
        elif layout == desired:
            return x  # Its gradient is summed with those of its other uses, and reduced once.
        return redistribute(x, desired, self._recipe, mode)


class ColwiseParallel(_WithRecipe, parallel.ColwiseParallel):
    """Rounds the gather of its input, and the sum of that input's gradient.

    An output that it gathers stays exact, since that is how logits travel.
    """

    def _prepare_input_fn(  # type: ignore[override]
        self, input_layouts: Any, desired_input_layouts: Any, mod: Any, inputs: Any, mesh: Any
    ) -> DTensor:
        return self._prepared(
            inputs[0], mesh, input_layouts[0], desired_input_layouts[0], mode_of(mod)
        )


class RowwiseParallel(_WithRecipe, parallel.RowwiseParallel):
    """Rounds the sum of its output, and the gather of that output's gradient."""

    def _prepare_output_fn(  # type: ignore[override]
        self, output_layouts: Any, use_local_output: bool, mod: Any, outputs: Any, mesh: Any
    ) -> Tensor:
        if outputs.placements != output_layouts:
            outputs = redistribute(outputs, output_layouts[0], self._recipe, mode_of(mod))
        result: Tensor = outputs.to_local() if use_local_output else outputs
        return result


class PrepareModuleInput(_WithRecipe, parallel.PrepareModuleInput):
    """Rounds the gathers of floating inputs, and the sums of their gradients."""

    def _prepare_input_arg(
        self,
        input: Any,
        mesh: Any,
        input_layout: Placement | None,
        desired_layout: Placement | None,
    ) -> Any:
        if input_layout is None or desired_layout is None or not isinstance(input, Tensor):
            return super()._prepare_input_arg(input, mesh, input_layout, desired_layout)
        prepared = self._prepared(input, mesh, input_layout, desired_layout, mode_of(self._module))
        return prepared.to_local() if self.use_local_output else prepared
