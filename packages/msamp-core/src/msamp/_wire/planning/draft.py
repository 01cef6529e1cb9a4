"""A plan in the making: an algorithm adds each step to all of its chunks at once."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from msamp._formats import Codec
from msamp._kernels.segments import NONE, NUMEL, SCRATCH, Column, Stage
from msamp._wire.planning import tables
from msamp._wire.planning.layout import Region
from msamp._wire.planning.messages import Messages
from msamp._wire.planning.steps import Launch, Step, Transfer, Tuning
from msamp._wire.planning.tables import Table
from msamp._wire.planning.topology import Topology


class Site(NamedTuple):
    """Where a plan is to run."""

    topology: Topology
    tuning: Tuning
    kernels: Any
    """A back end: see `msamp._kernels.backends`."""
    device: torch.device


class Draft:
    def __init__(self, site: Site, chunks: int) -> None:
        self._site = site
        self.steps: list[list[Step]] = [[] for _ in range(chunks)]
        self.early_transfers = 1
        self.residual_bytes: dict[int, int] = {}
        """By the index of the tensor."""
        self.scratch_bytes = self.table_bytes = self.bytes_sent = self.bytes_if_exact = 0

    def reserve(self, nbytes: Any) -> int:
        """Return the start of `nbytes` of scratch, or of the most that any chunk asks for."""
        start = self.scratch_bytes
        self.scratch_bytes += int(np.max(nbytes))
        return start

    def reserve_start(self, nbytes: int) -> int:
        """Reserve the scratch's start, which phases use in turn. It comes before any `reserve`."""
        self.scratch_bytes = max(self.scratch_bytes, nbytes)
        return 0

    def launch(
        self,
        table: Table,
        chunk: Column,
        stage: Stage,
        row_bytes: Column | None = None,
        noise: str | None = None,
    ) -> None:
        """Add one launch to each chunk that has rows.

        `chunk` is each segment's, in order. `noise` names the random bits: by default, the rank.
        """
        site = self._site
        edges = np.searchsorted(chunk[table.segment], np.arange(len(self.steps) + 1)).tolist()
        # On a GPU a table also lists its tiles.
        self.table_bytes += table.rows.nbytes + int(table.rows[:, NUMEL].sum()) // 256
        for index, (start, stop) in enumerate(itertools.pairwise(edges)):
            if start < stop:
                if row_bytes is not None:
                    stage = stage._replace(row_bytes=int(row_bytes[index]))
                kernel = site.kernels.load_table(table.rows[start:stop], stage, site.device)
                self.steps[index].append(Launch(kernel, noise or site.topology.rank))

    def pack(
        self,
        messages: Messages,
        at: Column,
        codec: Codec,
        differences: bool = False,
        feedback: float = 0.0,
    ) -> None:
        """Write the segments that this rank has a source for to their payloads at `at`."""
        mine = messages.segments.source_type != NONE
        segments = messages.segments.take(mine)
        table = tables.pack(
            segments, tables.in_scratch(segments, at[mine], codec), codec, differences
        )
        stage = Stage(codec, feedback=feedback, differences=differences)
        self.launch(table, messages.chunk[mine], stage)

    def unpack(
        self, messages: Messages, at: Column, codec: Codec, differences: bool = False
    ) -> None:
        """Write the payloads at `at` to the segments that this rank has a target for."""
        mine = messages.segments.target_type != NONE
        segments = messages.segments.take(mine)
        table = tables.unpack(segments, tables.in_scratch(segments, at[mine], codec), codec)
        self.launch(table, messages.chunk[mine], Stage(codec, differences=differences))

    def add(self, steps: Iterable[Step], if_exact: Any = None) -> None:
        """Add a step to each chunk. `if_exact`: what the transfers would send exact."""
        sent = 0
        for of_chunk, step in zip(self.steps, steps, strict=True):
            of_chunk.append(step)
            sent += step.nbytes if isinstance(step, Transfer) else 0
        self.bytes_sent += sent
        self.bytes_if_exact += sent if if_exact is None else int(if_exact)


def scratch(start: Any, nbytes: Any) -> Region:
    return Region(SCRATCH, int(start), int(start + nbytes))
