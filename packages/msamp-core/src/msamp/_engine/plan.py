"""Plans: all that can be known about a call before its addresses are, worked out once."""

import functools
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from msamp._engine import algorithms, preludes, stock
from msamp._engine.draft import Draft, Site
from msamp._engine.layout import FLOAT32, ITEMSIZE, Context, Layout, Pieces, is_real
from msamp._engine.ops import SUMS, ByTorch, Reducer
from msamp._engine.steps import Chunk
from msamp._engine.summing import Reduction
from msamp._kernels.segments import CODED, NONE, Kernel


class Request(NamedTuple):
    """What a call asks for. With its tensors' signature and its recipe, it decides the plan."""

    collective: str
    describe: Callable[..., Layout]
    """Returns the layout, given a `Context` and `arguments`."""
    arguments: tuple[Hashable, ...] = ()
    op: str | None = None
    root: int | None = None
    differences: bool = False
    reducer: Reducer | None = None
    recurs: bool = True
    """False if its sizes are unlikely to come again, so that its plan is not worth keeping."""


class Plan:
    """A layout, and once `compile` has seen the topology, its chunks.

    Args:
        uncompressed_because: Why nothing is to be rounded that need not be, or None.
    """

    def __init__(
        self, request: Request, context: Context, uncompressed_because: str | None
    ) -> None:
        layout = request.describe(context, *request.arguments)
        self._stochastic = context.recipe.rounding == "stochastic"
        pieces, reasons = layout.pieces, layout.reasons
        spared = pieces.are_rounded & (uncompressed_because is not None)
        self.spares_values = bool(spared.any())
        if self.spares_values:
            wire = np.where(spared, pieces.plain, pieces.wire)
            pieces = pieces._replace(
                wire=wire, reason=np.where(spared, len(reasons), pieces.reason)
            )
            reasons = [*reasons, uncompressed_because]
        self.request, self.layout = request, layout._replace(pieces=pieces, reasons=reasons)
        self.is_uncompressed = uncompressed_because is not None
        self.is_dense = self.is_uncompressed and self._is_one_stock_call()

        counted = (pieces.source_type != NONE) | (request.collective == "broadcast")
        values = np.bincount(pieces.reason, pieces.numel * counted).tolist()
        self.exact = {r: int(n) for r, n in zip(reasons, values, strict=False) if r and n}
        """For `stats()`: how many of this rank's values travel exact, by reason."""
        targets = pieces.take(pieces.target_type != NONE)
        written = np.concatenate([targets.target, targets.target_scales, pieces.residual])
        self.written = set(written[written > 0].tolist())
        self.nbytes = (32 << 10) + len(pieces) * pieces.numel.nbytes
        self.chunks: list[Chunk] | None = None

    def compile(self, site: Site) -> None:
        if self.is_uncompressed and site.topology.nvlinked:  # As one node it needs no sends.
            site = site._replace(topology=site.topology.as_one_node())
        drafts, codec = list(self._drafts(site)), self.layout.codec
        self.scratch_bytes = max((draft.scratch_bytes for draft in drafts), default=0)
        self.bytes_sent = sum(draft.bytes_sent for draft in drafts)
        self.bytes_if_exact = sum(draft.bytes_if_exact for draft in drafts)
        self.nbytes += sum(draft.table_bytes for draft in drafts)
        self.find_amaxes: Kernel | None = None
        if codec.block_size is None and (own := preludes.encoded_here(self.layout.pieces)):
            self.find_amaxes = preludes.amax_kernel(own, codec, site, self.request.differences)
        self._site = site
        self.chunks = [Chunk(steps, d.early_transfers) for d in drafts for steps in d.steps]

    @functools.cached_property
    def sampler(self) -> preludes.Sampler | None:
        """None if this rank encodes nothing."""
        if (own := preludes.encoded_here(self.layout.pieces)) is None:
            return None
        return preludes.Sampler(own, self.layout.codec, self._site, self.request.differences)

    @functools.cached_property
    def byte_shares(self) -> dict[str | None, float]:
        """For `audit()`: the share of the bytes that is exact for each reason. None: rounded."""
        pieces, reasons, codec, _ = self.layout
        if (own := pieces.source_type != NONE).any():  # Otherwise this rank only passes them on.
            pieces = pieces.take(own)
        coded = pieces.wire == CODED
        size = np.where(coded, codec.bytes_a_value, ITEMSIZE[np.where(coded, 0, pieces.wire)])
        nbytes = np.bincount(pieces.reason, pieces.numel * size).tolist()
        shares: Counter[str | None] = Counter()
        for reason, count in zip(reasons, nbytes, strict=False):
            shares[reason or None] += count  # An empty reason is for values that are low-bit.
        total = shares.total()
        return {reason: count / total for reason, count in shares.items() if count}

    def _is_one_stock_call(self) -> bool:
        pieces, request = self.layout.pieces, self.request
        if self.layout.dense is None or request.reducer or (pieces.wire == CODED).any():
            return False
        if request.op is None:
            return True
        return request.op in SUMS and request.root is None and self._sums_as_it_is(pieces)

    def _sums_as_it_is(self, pieces: Pieces) -> bool:
        """Return whether the back end may sum these in their own dtype.

        It may for float32, and for values that would otherwise have been rounded.
        """
        types = np.unique(pieces.plain)
        return len(types) == 1 and bool(
            is_real(types)[0] and (self.spares_values or types[0] == FLOAT32)
        )

    def _drafts(self, site: Site) -> Iterator[Draft]:
        request, (pieces, _, codec, _) = self.request, self.layout
        if self.is_dense and (len(pieces.numel) or request.collective == "all_to_all"):
            yield stock.dense(request.collective, self.layout, site, request.op, request.root)
        elif request.collective == "all_to_all":  # Others may have values where this rank has none.
            yield algorithms.all_to_all(pieces, codec, site)
        elif request.op is not None:
            for family, how in _families(pieces, request.op, request.reducer):
                yield self._reduction(family, how, site)
        elif len(pieces.numel) and request.root is not None:
            yield algorithms.broadcast(pieces, codec, site, request.root)
        elif len(pieces.numel):
            yield algorithms.all_gather(pieces, codec, site, request.differences)

    def _reduction(self, pieces: Pieces, how: Reduction, site: Site) -> Draft:
        scatters, codec = self.request.collective == "reduce_scatter", self.layout.codec
        if self.is_uncompressed and how.reducer is None:
            if not self._sums_as_it_is(pieces):
                pieces = pieces._replace(wire=np.full_like(pieces.wire, FLOAT32))
            reduce = stock.reduce_scatter if scatters else stock.all_reduce
            return reduce(pieces, codec, site, how.op)
        if scatters:
            return algorithms.reduce_scatter(pieces, codec, site, how)
        plain_sum = how.reducer is None and self.request.root is None and not self._stochastic
        if plain_sum and algorithms.suits_a_swap(pieces, codec, site):
            return algorithms.swap(pieces, codec, site, how.op)
        return algorithms.all_reduce(pieces, codec, site, how, self.request.root)


def _families(
    pieces: Pieces, op: str, reducer: Reducer | None
) -> Iterator[tuple[Pieces, Reduction]]:
    """The kernels sum all real values in one exchange. Each other dtype has one of its own."""
    by_kernels = is_real(pieces.plain) & (op in SUMS)
    family = np.where(by_kernels | (reducer is not None), -1, pieces.plain)
    for each in np.unique(family).tolist():
        yield pieces.take(family == each), Reduction(op, reducer if each < 0 else ByTorch(op))


class PlanCache:
    """Keeps the most recently used plans, up to `limit` bytes of tables."""

    def __init__(self, limit: int = 64 << 20) -> None:
        self._limit = limit
        self._plans: OrderedDict[Any, Plan] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._plans)

    def get(self, key: Hashable) -> Plan | None:
        with self._lock:
            if (plan := self._plans.get(key)) is not None:
                self._plans.move_to_end(key)
            return plan

    def put(self, key: Hashable, plan: Plan) -> None:
        with self._lock:
            held = sum(each.nbytes for each in self._plans.values())
            while self._plans and held + plan.nbytes > self._limit:
                held -= self._plans.popitem(last=False)[1].nbytes
            self._plans[key] = plan
