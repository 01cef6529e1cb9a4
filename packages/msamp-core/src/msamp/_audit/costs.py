"""How many bytes a back end's own collective sends from this rank."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves

OPERATORS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "gather_": "gather",
    "scatter_": "scatter",
    "send": "send",
    "barrier": "barrier",
    "monitored_barrier_": "barrier",
}
"""The collective that each of c10d's operators makes. Its input is its last argument of tensors."""


def flat(tensors: Any) -> list[Tensor]:
    return list(tree_leaves(tensors))


def sent(
    collective: str, inputs: Sequence[Tensor], group: ProcessGroup, options: Any, on_gloo: bool
) -> float:
    """NCCL is taken to use rings. `options` are the operator's arguments after its group."""
    size, rank = group.size(), group.rank()
    nbytes, ring = sum(map(_nbytes, inputs)), (size - 1) / size
    if collective == "all_gather" or any(tensor.is_sparse for tensor in inputs):
        return nbytes * (size - 1)
    # Gloo's reduce-scatter is an all-reduce, of which each rank keeps a part.
    if collective == "all_reduce" or (collective == "reduce_scatter" and on_gloo):
        return 2 * nbytes * ring
    if collective == "all_to_all" and len(inputs) == size:
        return nbytes - _nbytes(inputs[rank])
    if collective == "all_to_all" and sum(splits := options[1]):
        return float(nbytes * (1 - splits[rank] / sum(splits)))
    if collective in ("reduce_scatter", "all_to_all", "scatter"):  # Only a root scatters anything.
        return nbytes * ring
    if collective == "gather":
        return nbytes * (rank != int(options[0]))
    if collective == "reduce":
        is_root = rank == int(options[1])
        return nbytes * (ring if is_root else 1) if on_gloo else nbytes * (not is_root)
    if collective == "broadcast":
        place = (rank - int(options[0])) % size
        return nbytes * (_children_in_tree(place, size) if on_gloo else place < size - 1)
    return nbytes if collective == "send" else 0


def _nbytes(tensor: Tensor) -> int:
    return tensor._values().nbytes + tensor._indices().nbytes if tensor.is_sparse else tensor.nbytes


def _children_in_tree(place: int, size: int) -> int:
    """In round k of Gloo's broadcast, each of the first 2**k ranks sends to the one 2**k on."""
    return sum(place < 2**k and place + 2**k < size for k in range(size.bit_length()))
