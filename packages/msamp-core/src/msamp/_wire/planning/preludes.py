"""What a call computes from its inputs before any chunk may overwrite them."""

from typing import Any

import numpy as np
import torch

from msamp._formats import Codec, round_up
from msamp._kernels.segments import AMAX, CODED, SCRATCH, Column, Kernel, Operand, Stage
from msamp._stats import Sample
from msamp._wire.planning import tables
from msamp._wire.planning.draft import Site
from msamp._wire.planning.layout import FLOAT32, Pieces
from msamp._wire.planning.messages import split

_WINDOW_BYTES, _WINDOWS = 1024, 128


def encoded_here(pieces: Pieces) -> Pieces | None:
    """Return the pieces whose values this rank encodes, if there are any."""
    encoded = (pieces.wire == CODED) & (pieces.source_type >= 0)
    return pieces.take(encoded) if encoded.any() else None


def amax_kernel(pieces: Pieces, codec: Codec, site: Site, differences: bool) -> Kernel:
    """Return the kernel that finds each piece's largest magnitude, for its one scale."""
    source = tables.source_of(pieces, codec)
    table = tables.compute(pieces, source, Operand(type=AMAX), codec, differences)
    stage = Stage(codec, differences=differences)
    kernel: Kernel = site.kernels.load_table(table.rows, stage, site.device)
    return kernel


class Sampler:
    """Rounds evenly spaced windows of the pieces once, so that its cost does not grow with them."""

    def __init__(self, pieces: Pieces, codec: Codec, site: Site, differences: bool) -> None:
        nbytes = pieces.nbytes(codec)
        period = int(nbytes.sum()) // _WINDOWS
        edges: Column = np.zeros(1, np.int64)
        if period > _WINDOW_BYTES:
            edges = (period * np.arange(_WINDOWS)[:, None] + [0, _WINDOW_BYTES]).ravel()
        segments, interval = split(pieces, np.cumsum(nbytes) - nbytes, edges, codec)
        segments = segments.take(interval % 2 == 0)
        segments = segments._replace(residual=segments.residual * 0)
        lengths, sizes = round_up(4 * segments.numel), segments.nbytes(codec)
        self._row_bytes, self._nbytes = int(lengths.sum()), int(2 * lengths.sum() + sizes.sum())
        at = np.cumsum(lengths) - lengths
        meant, decoded = (Operand(SCRATCH, at + row * self._row_bytes, FLOAT32) for row in (0, 1))
        payloads = tables.in_scratch(
            segments, 2 * self._row_bytes + np.cumsum(sizes) - sizes, codec
        )
        source = tables.source_of(segments, codec)
        self._device = site.device
        self._kernels = [
            site.kernels.load_table(
                tables.compute(segments, start, end, codec, minus).rows,
                Stage(codec, differences=minus),
                site.device,
            )
            for start, end, minus in (
                (source, meant, differences),
                (meant, payloads, False),
                (payloads, decoded, False),
            )
        ]

    def fill(self, sample: Sample, bound: Any, seed: int | None) -> None:
        memory = torch.zeros(self._nbytes, dtype=torch.uint8, device=self._device)
        for kernel in self._kernels:
            kernel(bound, memory, seed)
        sample.add(*memory[: 2 * self._row_bytes].view(torch.float32).view(2, -1))
