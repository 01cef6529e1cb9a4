"""Where a model's residuals are kept. `msamp._kernels.residuals` says what they are."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Residuals:
    """This rank's, by a name for each parameter and kind of traffic."""

    def __init__(self) -> None:
        self.chosen: set[str] = set()
        """The parameters that have feedback since their optimizer needs it."""
        self._tensors: dict[str, Tensor] = {}
        self._layouts: dict[str, str] = {}

    def __reduce__(self) -> Any:
        return Residuals, ()  # A copy of a model owes nothing.

    @torch.inference_mode(False)
    def tensor(self, name: str, layout: str, nbytes: int, device: torch.device) -> Tensor:
        """Return a residual's bytes. One from another rank, cluster or format starts at zero."""
        if self._layouts.get(name) != layout or len(self._tensors[name]) != nbytes:
            self._tensors[name] = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        self._layouts[name], self._tensors[name] = layout, self._tensors[name].to(device)
        return self._tensors[name]

    def state_dict(self) -> dict[str, Any]:
        """The copies are on the host, so that saving needs no more of a GPU's memory."""
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in self._tensors.items()}
        return {"residuals": copies, "layouts": dict(self._layouts), "chosen": sorted(self.chosen)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        tensors = {name: each.clone() for name, each in state.get("residuals", {}).items()}
        self._layouts = {name: state["layouts"][name] for name in tensors}
        self._tensors, self.chosen = tensors, set(state.get("chosen", ()))


class Feedback(NamedTuple):
    """The residuals of one call: a name for each of its spans that has one."""

    residuals: Residuals
    names: list[str]
