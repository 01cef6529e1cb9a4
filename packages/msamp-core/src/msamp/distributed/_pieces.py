"""A collective on many tensors, each with an owner and blocks of its own."""

from functools import partial

from torch import Tensor
from torch.distributed import Work

from msamp._kernels import seeds
from msamp.distributed import _algorithms
from msamp.distributed._call import Call
from msamp.distributed._parts import Part


class Pieces:
    """Collects flat tensors under the ranks that own them, and launches them as one exchange.

    Every rank adds pieces of the same sizes in the same order. For a reduction, `call` has its
    operator first. Stochastic rounding takes `seed`, or else one from torch's generator.
    """

    def __init__(self, call: Call, seed: int | None = None) -> None:
        self.call = call
        self.owned: list[list[Part]] = [[] for _ in range(call.size)]
        self._seed = call.draw_seed() if seed is None or call.recipe.rounding == "nearest" else seed

    def add(
        self,
        owner: int,
        source: Tensor,
        target: Tensor,
        exact_because: str | None,
        differences: bool = False,
    ) -> None:
        """Add a piece. In an all-reduce, which chooses its own owners, `owner` is 0."""
        seed = seeds.derive(self._seed, owner, len(self.owned[owner]))
        self.owned[owner].append(self.call.part(source, target, exact_because, seed, differences))

    def all_reduce(self, op: str, results: list[Tensor], async_op: bool) -> Work | None:
        algorithm = partial(_algorithms.all_reduce, self.owned[0], op, None)
        return self._launch(algorithm, self.owned[0], results, async_op)

    def reduce_scatter(self, op: str, results: list[Tensor], async_op: bool) -> Work | None:
        parts = [part for parts in self.owned for part in parts]
        algorithm = partial(_algorithms.reduce_scatter, self.owned, op)
        return self._launch(algorithm, parts, results, async_op)

    def all_gather(self, results: list[Tensor], async_op: bool) -> Work | None:
        algorithm = partial(_algorithms.all_gather, self.owned)
        return self._launch(algorithm, self.owned[self.call.rank], results, async_op)

    def _launch(
        self,
        algorithm: _algorithms.Algorithm,
        own: list[Part],
        results: list[Tensor],
        async_op: bool,
    ) -> Work | None:
        self.call.facts["pieces"] = [list(map(self._describe, parts)) for parts in self.owned]
        return self.call.launch(algorithm, own, results, async_op)

    def _describe(self, part: Part) -> tuple[object, ...]:
        # An owner may sum into, or gather from, a tensor of a dtype that its peers do not know.
        shared = part.source if self.call.op else part.target
        return part.numel, shared.dtype, part.exact_because
