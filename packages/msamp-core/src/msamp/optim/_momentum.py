"""One parameter's state under Muon: torch's "momentum_buffer", and a "step".

The momentum is int8 with a bfloat16 scale for each 32 values. Orthogonalising magnifies noise, so
the code is the one with the least absolute error, which no float has. A block's largest code is
always 127, so writing what was read changes no value.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from msamp._formats import block_count
from msamp._kernels.coded import SCALE_FLOOR
from msamp._kernels.moments import Moment, dither
from msamp._kernels.seeds import derive, random_bits, random_bits_of
from msamp.optim import _shards, _state
from msamp.optim._moment_tensor import MomentTensor

NAME, FORMAT_VERSION = "momentum_buffer", 1
NAMES = (NAME,)
_BLOCK, _TOP = 32, 127
_GOLDEN = 0.6180339887


@dataclass(eq=False)
class Momentum:
    momentum_buffer: Moment
    like: Tensor

    def read(self, name: str = NAME) -> Tensor:
        codes, scales = self.momentum_buffer
        assert scales is not None
        values = _blocks(codes) * scales.float()[:, None]
        return values.view(-1)[: len(codes)].view(self.like.shape)

    def write(self, name: str, values: Tensor, step: int | None = None) -> None:
        """A step rounds small changes stochastically, since to nearest it would undo them."""
        (codes, scales), blocks = self.momentum_buffer, _blocks(values.reshape(-1))
        assert scales is not None
        old = _blocks(codes) * scales.float()[:, None] if step is not None else blocks
        amax = blocks.abs().amax(dim=1)
        least = (amax / torch.full_like(amax, _TOP)).clamp_(min=SCALE_FLOOR)
        least = (least.view(torch.int32) & ~0xFFFF).view(torch.float32)  # The largest saturates.
        scales.copy_(least.where(amax.isfinite(), torch.nan))
        scaled, noise = blocks / scales.float()[:, None], torch.full_like(amax, 0.5)[:, None]
        if step is not None:
            first = random_bits(derive(step, len(codes)) or 0, len(amax), amax.device) / 2**32
            noise = (first[:, None] + torch.arange(_BLOCK, device=amax.device) * _GOLDEN).frac_()
            noise.masked_fill_(old.sub_(blocks).abs_() > least[:, None], 0.5)
        rounded = scaled.add_(noise).floor_().clamp_(-_TOP, _TOP).nan_to_num_(0.0)
        codes.copy_(rounded.view(-1)[: len(codes)])

    def change(self, name: str, values: Tensor) -> None:
        """Write stochastically. So is each block's largest, which the scale would cut short."""
        blocks = _blocks(values.reshape(-1))
        random, top = random_bits_of(blocks), blocks.abs().amax(dim=1, keepdim=True)
        scales = dither(top / torch.full_like(top, _TOP), random[: len(top), None] & 0xFFFF, 16)
        blocks = blocks.where(
            (blocks.abs() != top) | ~top.isfinite(), blocks.sign() * scales * _TOP
        )
        self.write(name, blocks.view(-1)[: values.numel()], int(random.sum()))

    def copied_to(self, device: torch.device) -> "Momentum":
        parts: Any = (part.to(device, copy=True) for part in self.momentum_buffer)  # type: ignore[union-attr]
        return Momentum(Moment(*parts), self.like)


class State(dict[str, Any]):
    def __reduce__(self) -> Any:
        return dict, (saved(self),)


def moments_of(state: Mapping[str, Any]) -> Momentum | None:
    own = _shards.unwrapped(state.get(NAME))
    return own.moments if isinstance(own, MomentTensor) and own.is_whole else None


def held(state: Mapping[str, Any], parameter: Tensor, group: object) -> Any:
    own = moments_of(state)
    is_held = (
        own is not None and own.momentum_buffer.codes.device == _shards.local(parameter).device
    )
    return state if is_held and type(state) is State else loaded(state, parameter, group)


@torch.inference_mode(False)
@torch.no_grad()
def loaded(given: Mapping[str, Any], parameter: Tensor, group: object) -> State:
    """Return a copy of a low-bit or stock state. An empty one starts at zero."""
    state, local = saved(given), _shards.local(parameter)
    codes = local.new_zeros(local.numel(), dtype=torch.int8)
    scales = local.new_zeros(block_count(local.numel(), _BLOCK), dtype=torch.bfloat16)
    own = Momentum(Moment(codes, scales), torch.empty(local.shape, device="meta"))
    if given and NAME not in state:
        raise ValueError(f"LBMuon expects a state with {NAME}, but got one with {list(state)}")
    if given:
        values = decoded(state[NAME])
        is_local = isinstance(state[NAME], Mapping) and values.shape == local.shape
        own.write(
            NAME,
            values.to(local.device) if is_local else _state.own_values(NAME, values, parameter),
        )
    buffer = _shards.sharded_like(MomentTensor(own, NAME), parameter)
    return State({**state, NAME: buffer, "step": _state._counter(state.get("step", 0))})


def decoded(entry: Any) -> Any:
    """Return a saved momentum as real values."""
    return stored_in(entry).read() if isinstance(entry, Mapping) else entry


def stored_in(entry: Mapping[str, Any]) -> Momentum:
    """Return the momentum that shares the memory of a saved one's codes and scales."""
    parts: Any = map(entry.get, ("codes", "scales", "version"))
    codes, scales, version = parts
    if version is None or int(version) != FORMAT_VERSION:
        raise ValueError(f"LBMuon reads {NAME} in format {FORMAT_VERSION}, but got {version!r}")
    are_tensors = isinstance(codes, Tensor) and isinstance(scales, Tensor)
    if not (
        are_tensors
        and codes.dtype == torch.int8
        and scales.shape == (block_count(codes.numel(), _BLOCK),)
    ):
        raise ValueError(f"LBMuon expects {NAME} as int8 codes, with a scale for each {_BLOCK}")
    return Momentum(Moment(codes.reshape(-1), scales), codes)


def saved(state: Mapping[str, Any]) -> dict[str, Any]:
    if (own := moments_of(state)) is None:
        return dict(state)
    codes, scales = own.momentum_buffer
    version = torch.tensor(FORMAT_VERSION, dtype=torch.uint8, device="cpu")
    return {
        **state,
        NAME: {"codes": codes.view(own.like.shape), "scales": scales, "version": version},
    }


def with_real_moments(state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    real = _shards.sharded_like(decoded(saved(state)[NAME]), parameter)
    return {**state, NAME: real, "step": state["step"].clone()}


def _blocks(flat: Tensor) -> Tensor:
    return (F.pad(flat, (0, -len(flat) % _BLOCK)) if len(flat) % _BLOCK else flat).view(-1, _BLOCK)
