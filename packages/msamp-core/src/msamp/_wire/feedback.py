"""Where a model's residuals are kept. `msamp._kernels.residuals` says what they are."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msamp import _checkpoints


class Residuals:
    """This rank's, by a name for each parameter and kind of traffic."""

    def __init__(self) -> None:
        self.chosen: set[str] = set()
        """The parameters that have feedback since their optimizer needs it."""
        self.seen: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """The optimizers that have been asked for those, with the number of groups they had."""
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
        own = {"residuals": copies, "layouts": dict(self._layouts), "chosen": sorted(self.chosen)}
        return _checkpoints.own_entry(own)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = _checkpoints.own_part(state)
        self.seen.clear()
        tensors = {name: each.clone() for name, each in state.get("residuals", {}).items()}
        self._layouts = {name: state["layouts"][name] for name in tensors}
        self._tensors, self.chosen = tensors, set(state.get("chosen", ()))


class Feedback(NamedTuple):
    """The residuals of one call: a name for each of its spans that has one."""

    residuals: Residuals
    names: list[str]
