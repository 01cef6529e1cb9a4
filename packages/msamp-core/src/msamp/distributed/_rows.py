"""Rounds activations row by row, so that no token's rounding depends on another token."""

import math
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.futures import Future

from msamp import _stats
from msamp._formats import Codec, Format, Recipe, check_recipe, round_up
from msamp._kernels import codec
from msamp._kernels.coded import Coded
from msamp._wire import gate
from msamp._wire.running.channel import forced_compression

_ROWS_ASSUMED = 128
"""Where ranks do not know each other's rows, `min_numel` is held against this many."""


class RowCodec:
    """Turns a tensor into a *payload*: for each row of its last dimension, codes and then scales.

    It is for sends, and rounds as the collectives round rows, by the recipe's `for_forward()`.
    `kind` names the traffic in `msamp.stats()`.
    """

    __module__ = "msamp.distributed.activations"

    def __init__(self, recipe: Recipe, kind: str) -> None:
        check_recipe(recipe)
        self._recipe, self._kind = recipe.for_forward(), kind

    def __repr__(self) -> str:
        """All that decides what a payload means. Both ends of a transfer must have the same."""
        recipe, off = self._recipe, f", {gate.SWITCHED_OFF}" * (forced_compression() is False)
        return f"{recipe.format}, block_size={recipe.block_size}, min_numel={recipe.min_numel}{off}"

    def why_exact(self, tensor: Tensor, *, rows_vary: bool = False) -> str | None:
        """Return why `tensor` is not to be rounded, or None. Its values do not count.

        With `rows_vary`, its number of rows does not count either.
        """
        if tensor.dim() < 2 and tensor.is_floating_point():
            return gate.VECTOR
        width = tensor.shape[-1] if tensor.dim() else 0
        numel = width * _ROWS_ASSUMED if rows_vary else tensor.numel()
        off = gate.SWITCHED_OFF if forced_compression() is False else None
        return gate.why_exact(self._recipe, tensor.dtype, numel, width=width, off=off)

    def empty(self, like: Tensor) -> Tensor:
        """Return room for the payload of `like`: uint8, with its shape but for the last size."""
        shape = *like.shape[:-1], self._row_bytes(like.shape[-1])
        payload = torch.empty(shape, dtype=torch.uint8, device=like.device)
        vars(payload.untyped_storage())["msamp_kind"] = self._kind
        return payload

    def encode(self, tensor: Tensor) -> Tensor:
        """Return the payload of `tensor`."""
        payload, width = self.empty(tensor), tensor.shape[-1]
        rows, (format, block) = tensor.detach().reshape(-1, width), self._blocks(width)
        if width % block:  # The zeros do not travel. They also keep the tail from being rotated.
            rows = F.pad(rows, (0, -width % block))
        coded = codec.empty(rows.numel(), format, block, rows.device)
        codec.encode(rows.contiguous().view(-1), coded)
        for packed, apart in self._parts(payload, coded, width):
            packed.copy_(apart)
        if (sample := _stats.start_sample(self._kind)) is not None:
            self.decode(payload, decoded := torch.empty_like(tensor, dtype=torch.float32))
            sample.add(tensor.detach(), decoded)
            _stats.keep(self._kind, sample)
        return payload

    def decode(self, payload: Tensor, output: Tensor) -> None:
        """Fill `output` from its payload, or with the sum of several that lie end to end."""
        if not output.numel():
            return
        format, block = self._blocks(width := output.shape[-1])
        rows, padded = output.numel() // width, round_up(width, block)
        terms = payload.numel() // (rows * self._row_bytes(width))
        coded = codec.empty(terms * rows * padded, format, block, output.device)
        if padded != width:
            coded.codes.zero_()
        for packed, apart in self._parts(payload, coded, width):
            apart.copy_(packed)
        coded = coded._replace(
            codes=coded.codes.view(terms, -1), scales=coded.scales.view(terms, -1)
        )
        with torch.inference_mode():  # As a receive does, it may write to any tensor.
            direct = padded == width and output.is_contiguous()
            values = output if direct else output.new_empty(rows, padded)
            codec.decode(coded, values.view(-1))
            if not direct:
                output.copy_(values[:, :width].reshape(output.shape))

    def count(self, tensor: Tensor, exact_because: str | None = None, times: float = 1) -> None:
        """Add a call to `msamp.stats()` that has sent `tensor` that many times."""
        if_exact = round(tensor.nbytes * times)
        if exact_because:
            _stats.record(self._kind, if_exact, if_exact, {exact_because: tensor.numel()})
        else:
            rows = math.prod(tensor.shape[:-1]) * times
            _stats.record(self._kind, round(rows * self._row_bytes(tensor.shape[-1])), if_exact, {})

    def decoding(self, work: Any, payload: Tensor, output: Tensor) -> dist.Work:
        """Return a work whose `wait()` also decodes what `work` has received."""
        return Following(work, [output], lambda: self.decode(payload, output))

    def _blocks(self, width: int) -> tuple[Format, int]:
        """Those of the collectives' rows."""
        layout = Codec.of(self._recipe, 2).by_rows(width)
        block = layout.block_size or 1
        return layout.format, block if layout.format.rotates else min(
            block, round_up(width, 2) or 2
        )

    def _sizes(self, width: int) -> tuple[int, int]:
        layout = Codec(*self._blocks(width))
        return layout.codes_nbytes(width), layout.scales_nbytes(width)

    def _row_bytes(self, width: int) -> int:
        """A multiple of four, so that a framework may take a payload for floats."""
        return int(round_up(sum(self._sizes(width)), 4))

    def _parts(self, payload: Tensor, coded: Coded, width: int) -> list[tuple[Tensor, Tensor]]:
        """Return the codes and the scales: as they lie in the payload, and in `coded`."""
        if not payload.numel():
            return []
        packed, (codes, scales) = payload.view(-1, payload.shape[-1]), self._sizes(width)
        return [
            (packed[:, :codes], coded.codes.view(len(packed), -1)[:, :codes]),
            (packed[:, codes:][:, :scales], coded.scales.view(torch.uint8).view(len(packed), -1)),
        ]


def kind_of_payload(tensor: Tensor) -> str | None:
    """For `msamp.audit`: return the kind of traffic if `tensor` is a payload."""
    return None if tensor.is_sparse else vars(tensor.untyped_storage()).get("msamp_kind")


class Following(dist.Work):
    """A transfer with something to do before it is waited for, and something after."""

    def __init__(
        self,
        work: Any,
        results: Sequence[Tensor],
        after: Callable[[], object],
        before: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__()
        self._work, self._before, self._after, self._is_done = work, before, after, False
        self._results, self._lock = list(results), threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        with self._lock:
            if not self._is_done:
                self._before()
                self._work.wait(*([timeout] if timeout else []))
                self._after()
                self._is_done, self._after = True, lambda: None  # It held the payload.
        return True

    def get_future(self) -> Future[list[Tensor]]:
        """On a GPU waiting only orders streams. On the CPU a thread does it."""
        devices = [tensor.device for tensor in self._results[:1] if tensor.is_cuda]
        future: Future[list[Tensor]] = Future(devices=list(devices))

        def complete() -> None:
            try:
                self.wait()
            except Exception as error:
                future.set_exception(error)  # type: ignore[arg-type]
            else:
                future.set_result(self._results)

        complete() if devices else threading.Thread(target=complete, daemon=True).start()
        return future

    def is_completed(self) -> bool:
        return self._is_done or (self._work.is_completed() and self.wait())

    def _source_rank(self) -> int:
        return int(self._work._source_rank())
