"""Plans: all that can be known about a call before its addresses are, worked out once."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from msamp._formats import INT2, Codec
from msamp._kernels.segments import CODED, NONE, Kernel
from msamp._wire import gate
from msamp._wire.gate import IN_DOMAIN, MORE_THAN_STOCK, SUMS
from msamp._wire.planning import algorithms, preludes, slow_link, stock
from msamp._wire.planning.draft import Draft, Site
from msamp._wire.planning.layout import FLOAT32, ITEMSIZE, TYPE_OF, Context, Layout, Pieces, is_real
from msamp._wire.planning.reducers import ByTorch, Reducer
from msamp._wire.planning.slow_link import TOLERATED_BYTES
from msamp._wire.planning.steps import Chunk, Launch
from msamp._wire.planning.summing import Reduction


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
        kernels: A back end: see `msamp._kernels.backends`.
    """

    def __init__(self, request: Request, context: Context, kernels: Any) -> None:
        layout = request.describe(context, *request.arguments)
        self._recipe = context.recipe
        self.request, self.layout, self.kernels = request, layout, kernels
        self.is_uncompressed = context.off is not None
        self.spares_values = self.is_uncompressed and context.off in {
            layout.reasons[reason] for reason in set(layout.pieces.reason.tolist())
        }
        """Whether values would be rounded, were the call compressed."""
        self.is_dense = self.is_uncompressed and self._is_one_stock_call()
        self.exceeds_stock = False
        """Whether stock's collective runs since ours would send more. `compile` finds out."""
        pieces = layout.pieces
        targets = pieces.take(pieces.target_type != NONE)
        written = np.concatenate([targets.target, targets.target_scales])
        self.written = set(written[written > 0].tolist())
        self.nbytes = (32 << 10) + len(pieces) * pieces.numel.nbytes
        self.chunks: list[Chunk] | None = None

    def compile(self, site: Site) -> None:
        if self.is_uncompressed and site.topology.nvlinked:  # As one domain it needs no sends.
            site = site._replace(topology=site.topology.as_one_domain)
        elif self.request.collective == "all_to_all":
            self._spare_pairs(site)
        elif not self.is_dense and self._sends_more_than_stock(site):
            self.exceeds_stock = True
            reasons = [each and f"{each}; {MORE_THAN_STOCK}" for each in self.layout.reasons]
            self.layout = self.layout._replace(reasons=reasons)
            self._leave_exact(True, MORE_THAN_STOCK)
        drafts, codec = list(self._drafts(site)), self.layout.codec
        self.scratch_bytes = max((draft.scratch_bytes for draft in drafts), default=0)
        self.residual_bytes = {k: v for draft in drafts for k, v in draft.residual_bytes.items()}
        self.bytes_sent = sum(draft.bytes_sent for draft in drafts)
        self.bytes_if_exact = sum(draft.bytes_if_exact for draft in drafts)
        self.nbytes += sum(draft.table_bytes for draft in drafts)
        self.find_amaxes: Kernel | None = None
        if codec.block_size is None and (own := preludes.encoded_here(self.layout.pieces)):
            self.find_amaxes = preludes.amax_kernel(own, codec, site, self.request.differences)
        self._site = site
        self.chunks = [Chunk(steps, d.early_transfers) for d in drafts for steps in d.steps]

    @functools.cached_property
    def exact(self) -> dict[str, int]:
        """For `stats()`: how many of this rank's values travel exact, by reason."""
        pieces, reasons, _, _ = self.layout
        counted = (pieces.source_type != NONE) | (self.request.collective == "broadcast")
        values = np.bincount(pieces.reason, pieces.numel * counted).tolist()
        counts = zip(reasons, values, strict=False)
        return {r: int(n) for r, n in counts if r and n and not gate.is_eight_bits(r)}

    @functools.cached_property
    def sampler(self) -> preludes.Sampler | None:
        """None if this rank encodes nothing."""
        pieces, codec = self.layout.parts()[0]
        if (own := preludes.encoded_here(pieces)) is None:
            return None
        return preludes.Sampler(own, codec, self._site, self.request.differences)

    @functools.cached_property
    def byte_shares(self) -> dict[str | None, float]:
        """For `audit()`: the share of the bytes that is exact for each reason. None: rounded."""
        pieces, reasons, codec, _ = self.layout
        if (own := pieces.source_type != NONE).any():  # Otherwise this rank only passes them on.
            pieces = pieces.take(own)
        coded = pieces.wire == CODED
        rounded = np.where(pieces.reason, gate.EIGHT_BITS.bytes_a_value, codec.bytes_a_value)
        size = np.where(coded, rounded, ITEMSIZE[np.where(coded, 0, pieces.wire)])
        nbytes = np.bincount(pieces.reason, pieces.numel * size).tolist()
        shares: Counter[str | None] = Counter()
        for reason, count in zip(reasons, nbytes, strict=False):
            shares[reason or None] += count  # An empty reason is for values that are low-bit.
        total = shares.total()
        return {reason: count / total for reason, count in shares.items() if count}

    def _leave_exact(self, where: Any, reason: str) -> None:
        """Overrule the gate for those pieces, since the links would gain nothing."""
        pieces, reasons, _, _ = self.layout
        if (spared := pieces.are_rounded & where).any():
            pieces = pieces._replace(
                wire=np.where(spared, pieces.plain, pieces.wire),
                reason=np.where(spared, len(reasons), pieces.reason),
                residual=pieces.residual * ~spared,
            )
            self.layout = self.layout._replace(pieces=pieces, reasons=[*reasons, reason])

    def _spare_pairs(self, site: Site) -> None:
        """In an all-to-all only a transfer's two ends know it, so each piece is judged alone."""
        (pieces, _, codec, _), domain_of = self.layout, site.topology.real_domain_of
        if len(domain_of) > domain_of.max() + 1:
            self._leave_exact(domain_of[pieces.owner] == domain_of[site.topology.rank], IN_DOMAIN)
        excess = pieces.nbytes(codec) - pieces.nbytes_if_exact
        self._leave_exact(excess > TOLERATED_BYTES / site.topology.size + 32, MORE_THAN_STOCK)

    def _sends_more_than_stock(self, site: Site) -> bool:
        """Stock has nothing that reduces codes, and its other operators give other results."""
        request, (pieces, _, codec, _) = self.request, self.layout
        if request.op is not None:
            is_summed = request.op in SUMS and not request.reducer and not self.is_uncompressed
            pieces = pieces.take(is_real(pieces.plain) & is_summed)
        # Gloo divides after it has summed, so its average of float16 can overflow.
        overflows = request.op == "AVG" and not site.tuning.collectives
        if not len(pieces.numel) or (overflows and TYPE_OF[torch.float16] in pieces.plain):
            return False
        parts = self.layout._replace(pieces=pieces).parts()
        ours = sum(
            slow_link.of_ours(request.collective, *each, site, request.root) for each in parts
        )
        stock = slow_link.of_stock(request.collective, pieces, codec, site, request.root)
        return ours > stock + TOLERATED_BYTES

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
        for pieces, codec in self.layout.parts():
            takes_seeds = codec.format is INT2 or self._recipe.rounding == "stochastic"
            for draft in self._drafts_of(pieces, codec, site):
                for steps in () if takes_seeds or not self._recipe._is_random else draft.steps:
                    steps[:] = [s._replace(noise=None) if type(s) is Launch else s for s in steps]
                yield draft

    def _drafts_of(self, pieces: Pieces, codec: Codec, site: Site) -> Iterator[Draft]:
        request = self.request
        if self.is_dense and (len(pieces.numel) or request.collective == "all_to_all"):
            yield stock.dense(request.collective, self.layout, site, request.op, request.root)
        elif request.collective == "all_to_all":  # Others may have values where this rank has none.
            yield algorithms.all_to_all(pieces, codec, site)
        elif request.op is not None:
            for family, how in _families(pieces, request.op, request.reducer):
                yield from self._reductions(family, codec, how, site)
        elif len(pieces.numel) and request.root is not None:
            yield algorithms.broadcast(pieces, codec, site, request.root)
        elif len(pieces.numel):
            gather = stock.all_gather if self.exceeds_stock else algorithms.all_gather
            yield gather(pieces, codec, site, request.differences)

    def _reductions(
        self, pieces: Pieces, codec: Codec, how: Reduction, site: Site
    ) -> Iterator[Draft]:
        if how.reducer or not (self.is_uncompressed or self.exceeds_stock):
            yield self._our_reduction(pieces, codec, how, site)
            return
        if not (self.exceeds_stock or self._sums_as_it_is(pieces)):
            pieces = pieces._replace(wire=np.full_like(pieces.wire, FLOAT32))
        for type in np.unique(pieces.wire).tolist():
            call = pieces.take(pieces.wire == type), codec, site, how.op
            if self.request.collective == "reduce_scatter":
                yield stock.reduce_scatter(*call)
            else:
                yield stock.all_reduce(*call, self.request.root)

    def _our_reduction(self, pieces: Pieces, codec: Codec, how: Reduction, site: Site) -> Draft:
        if self.request.collective == "reduce_scatter":
            return algorithms.reduce_scatter(pieces, codec, site, how)
        plain_sum = (
            how.reducer is None and self.request.root is None and not self._recipe._is_random
        )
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
