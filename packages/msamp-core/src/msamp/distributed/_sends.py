"""Sends and receives of activations, with torch.distributed's signatures and a keyword `recipe`.

Both ends must use these functions, with the same recipe, shape and dtype.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from msamp._formats import Recipe
from msamp._policy import exact
from msamp._wire.calls import check_tensors, check_writable, real_group
from msamp._wire.guards import outside_compiler
from msamp._wire.running import torch_groups
from msamp._wire.running.channel import channel_for, checks_calls
from msamp.distributed._call import is_outsider
from msamp.distributed._neighbours import Mailbox
from msamp.distributed._rows import Following, RowCodec

_checked: weakref.WeakKeyDictionary[ProcessGroup, Counter[str]] = weakref.WeakKeyDictionary()
"""How many messages have been checked, for each sender, receiver and tag."""
_domains: weakref.WeakKeyDictionary[ProcessGroup, dict[int, int]] = weakref.WeakKeyDictionary()
"""The NVLink domain of each rank that this one has had to do with."""


@outside_compiler
def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
    *,
    recipe: Recipe = Recipe(),
) -> Work | None:
    """Send `tensor`, rounded row by row in the recipe's forward format. It does not change."""
    if is_outsider(group, "isend"):
        return None
    operation = dist.P2POp(dist.isend, tensor, dst, real_group(group), tag, group_dst)
    wire, after, before = _prepare(operation, group, recipe)
    work = dist.isend(wire.tensor, group=wire.group, tag=tag, group_dst=wire.group_peer)
    return Following(work, [tensor], after, before)


@outside_compiler
def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_src: int | None = None,
    *,
    recipe: Recipe = Recipe(),
) -> Work | None:
    """Receive from `isend`. `tensor` is filled in the work's `wait()`."""
    if is_outsider(group, "irecv"):
        return None
    from_anyone = src is None and group_src is None
    if from_anyone and checks_calls():
        raise ValueError("MSAMP_CHECK needs irecv's src, to compare the call with the sender's")
    peer = real_group(group).rank() if from_anyone else group_src
    operation = dist.P2POp(dist.irecv, tensor, src, real_group(group), tag, peer)
    wire, after, before = _prepare(operation, group, recipe)
    peer = None if from_anyone else wire.group_peer
    return Following(dist.irecv(wire.tensor, None, wire.group, tag, peer), [tensor], after, before)


@outside_compiler
def batch_isend_irecv(p2p_op_list: list[dist.P2POp], *, recipe: Recipe = Recipe()) -> list[Work]:
    """Start torch's `P2POp`s as one batch, which cannot deadlock on NCCL. Wait for every work."""
    if not p2p_op_list or not all(isinstance(each, dist.P2POp) for each in p2p_op_list):
        raise ValueError("batch_isend_irecv expects a list of torch.distributed.P2POp")
    prepared = [_prepare(operation, operation.group, recipe) for operation in p2p_op_list]
    tensors = [operation.tensor for operation in p2p_op_list]
    works = dist.batch_isend_irecv([wire for wire, _, _ in prepared])
    # NCCL returns one work for the batch, and Gloo one for each operation.
    shares = (
        [[each] for each in prepared] if len(works) == len(prepared) else [prepared] * len(works)
    )
    return [
        Following(
            work, tensors, _all([each[1] for each in share]), _all([each[2] for each in share])
        )
        for work, share in zip(works, shares, strict=True)
    ]


_Step = Callable[[], object]


def _all(steps: Sequence[_Step]) -> _Step:
    return lambda: [step() for step in steps]


def _prepare(
    operation: dist.P2POp, group: object, recipe: Recipe
) -> tuple[dist.P2POp, _Step, _Step]:
    """Return the operation on the wire, what to do after waiting for it, and what before."""
    tensor, sends, codec = operation.tensor, operation.op is dist.isend, RowCodec(recipe, "send")
    name = "isend" if sends else "irecv"
    check_tensors(name, [tensor])
    if not sends:
        check_writable(name, tensor)
    torch_groups.refuse_coalescing(name)
    wire = dist.P2POp(
        operation.op, tensor, operation.peer, real_group(operation.group), operation.tag
    )
    reason = exact.of_caller(group) or codec.why_exact(tensor) or _why_exact_with(wire)
    before = _check(wire, reason, codec) if checks_calls() else _all([])
    if sends:
        codec.count(tensor, reason)
        wire.tensor = tensor.detach().contiguous() if reason else codec.encode(tensor)
        return wire, _all([]), before
    if not reason:
        wire.tensor = codec.empty(tensor)
        return wire, lambda: codec.decode(wire.tensor, tensor), before
    if not tensor.is_contiguous():
        wire.tensor = tensor.new_empty(tensor.shape)
        return wire, lambda: tensor.detach().copy_(wire.tensor), before
    return wire, _all([]), before


def _why_exact_with(operation: dist.P2POp) -> str | None:
    """The first time, a GPU waits for the other end to name its domain, as NCCL's send does."""
    group, device = real_group(operation.group), operation.tensor.device
    channel, known = channel_for(group, device), _domains.setdefault(group, {})
    on_gpu_links = device.type != "cpu" and not torch_groups.goes_through_the_host(group, device)
    if not (on_gpu_links or channel.nvlink_domain):
        return None
    if (peer := operation.group_peer) not in known:
        mailbox = Mailbox(group, device)
        mailbox.put(f"domain {group.rank()}", str(channel.nvlink_domain))
        late = f"rank {operation.peer} has made no send or receive of msamp.distributed's"
        known[peer] = int(mailbox.read(f"domain {peer}", late))
    return channel.why_exact_with(known[peer])


def _check(operation: dist.P2POp, exact_because: str | None, codec: RowCodec) -> _Step:
    """Leave the other end a note, and return what compares its note with ours.

    The later end sees the earlier one's note before it posts. So unlike messages never meet, which
    would abort the process on Gloo.
    """
    group, tensor = real_group(operation.group), operation.tensor
    own, other = ("isend", "irecv") if operation.op is dist.isend else ("irecv", "isend")
    ends = (group.rank(), operation.group_peer)[:: 1 if own == "isend" else -1]
    counts, line = _checked.setdefault(group, Counter()), f"{ends} {operation.tag}"
    counts[line] += 1
    key, mailbox = f"{line} {counts[line]}", Mailbox(group, tensor.device)
    ours = f"{tuple(tensor.shape)} of {tensor.dtype} as {'they are' if exact_because else codec}"
    mailbox.put(f"{own} {key}", ours)

    def compare() -> None:
        late = f"MSAMP_CHECK has seen no msamp.distributed.{other} on rank {operation.peer}"
        if (theirs := mailbox.take(f"{other} {key}", late)) != ours:
            raise ValueError(
                f"MSAMP_CHECK: this {own} has {ours}, but the {other} on rank {operation.peer} "
                f"has {theirs}"
            )

    if not mailbox.has(f"{other} {key}"):
        return compare
    compare()
    return _all([])
