"""Lets torch.distributed.checkpoint load checkpoints whose keys are not those of our state dict.

Its planner casts codes of another dtype as if they were numbers. A stock Adam's checkpoint lacks
our own settings. And moments may be values or codes, in any format and dtype, on either side.
"""

from typing import Any

import torch
from torch import Tensor

from msamp.optim import _momentum, _shards, _state
from msamp.optim._moment_tensor import NAMES, Moments
from msamp.optim._settings import OWN_DEFAULTS

_PARTS = ("", "codes", "scales", "version", "shape")


def fit(planner: Any, stored: dict[str, Any]) -> None:
    wanted = planner.state_dict
    states = {key.rpartition(".")[0] for key in wanted if key.endswith(".step")}
    for key in [key for key in wanted if key not in stored]:
        group, _, name = key.rpartition(".")
        if name in OWN_DEFAULTS and f"{group}.msamp_version" in planner.mappings:
            del wanted[key]
        elif name == "step" and f"{group}.{_momentum.NAME}" in stored:
            # torch's Muon counts no steps. Ours learns of a load by a write to its count.
            torch.autograd.graph.increment_version(wanted.pop(key))
    detours = [
        _Detour(planner, stored, state, names)
        for state in states
        for names in (NAMES, (_momentum.NAME,))
        if _is_unlike(wanted, stored, state, names)
    ]
    if not detours:
        return
    by_key, commit = {key: each for each in detours for key in each.keys}, planner.commit_tensor

    def commit_tensor(item: Any, tensor: Tensor) -> None:
        commit(item, tensor)
        if item.dest_index.fqn in by_key:
            by_key[item.dest_index.fqn].arrived(tensor.numel())

    planner.commit_tensor = commit_tensor


def _keys(among: dict[str, Any], state: str, name: str) -> dict[str, str]:
    """Return the key of each part of a moment. Real values have one part, with no name."""
    keys = {part: f"{state}.{name}.{part}".removesuffix(".") for part in _PARTS}
    return {part: key for part, key in keys.items() if key in among}


def _is_unlike(
    wanted: dict[str, Any], stored: dict[str, Any], state: str, names: tuple[str, ...]
) -> bool:
    ours, theirs = ([_keys(side, state, name) for name in names] for side in (wanted, stored))
    if not all(ours + theirs) or not any("codes" in each for each in ours + theirs):
        return False
    return ours != theirs or any(
        (wanted[key].shape, wanted[key].dtype) != (stored[key].size, stored[key].properties.dtype)
        for each in ours
        for key in each.values()
    )


class _Detour:
    """Reads one parameter's moments as they are stored, and then converts them."""

    def __init__(
        self, planner: Any, stored: dict[str, Any], state: str, names: tuple[str, ...]
    ) -> None:
        wanted, self._missing = planner.state_dict, 0
        self._targets: dict[str, Any] = {}
        self._found: dict[str, Any] = {}
        self.keys: list[str] = []
        for name in names:
            targets = {part: wanted.pop(key) for part, key in _keys(wanted, state, name).items()}
            found = {}
            for part, key in _keys(stored, state, name).items():
                size, dtype = stored[key].size, stored[key].properties.dtype
                wanted[key] = found[part] = torch.empty(size, dtype=dtype, device="cpu")
                self._missing += size.numel()
                self.keys.append(key)
            self._targets[name], self._found[name] = targets.get("", targets), found.get("", found)

    def arrived(self, numel: int) -> None:
        self._missing -= numel
        if self._missing:
            return
        for name, target in reversed(self._targets.items()):
            is_muons = name == _momentum.NAME
            values = (
                _momentum.decoded(self._found[name])
                if is_muons
                else _state.decoded(self._found, name)
            )
            shape = (_state.like_of(target) if isinstance(target, dict) else target).shape
            if values.shape not in (shape, (shape.numel(),)):
                raise ValueError(f"the checkpoint's {name} has shape {values.shape}, not {shape}")
            if not isinstance(target, dict):
                _fill(target, values.reshape(shape))
            elif is_muons:
                _momentum.stored_in(target).write(name, values.to(target["codes"].device))
            else:
                self._encode(name, values.reshape(shape))

    def _encode(self, name: str, values: Tensor) -> None:
        first, second = (_state.flat_moment(each, self._targets[each]) for each in NAMES)
        both = Moments(first, second, torch.empty(values.shape, device="meta"))
        both.write(name, values.to(first.codes.device))
        # Unless they are contiguous, the flat ones are a copy.
        codes = self._targets[name]["codes"]
        codes.copy_(getattr(both, name).codes.view(codes.shape))


def _fill(target: Any, values: Tensor) -> None:
    if not hasattr(target, "local_shards"):
        _shards.local(target).copy_(_shards.local_like(values, target))
        return
    for shard in target.local_shards():  # FSDP1's.
        box = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        shard.tensor.copy_(values[tuple(slice(start, start + size) for start, size in box)])
