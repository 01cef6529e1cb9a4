"""`msamp.audit`: all the traffic of a block, ours or not.

Every collective and send, from Python or C++ and on any thread, is an operator of torch's `c10d`
library. For the length of the block each gets a kernel that counts it and passes it on.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed import ProcessGroup

from msamp._audit import costs, remedies
from msamp._audit.report import Report
from msamp._wire.guards import outside_compiler
from msamp._wire.running import torch_groups
from msamp._wire.running.pipeline import posting
from msamp.distributed._rows import kind_of_payload

_lock = threading.Lock()
_reports: list[Report] = []
_kernels: list[torch.library.Library] = []


@contextlib.contextmanager
def audit() -> Iterator[Report]:
    """Count what this process sends inside the block. Print the report, or call `as_dict()`."""
    report = Report()
    with _lock:
        if not _reports:
            _kernels.append(_register())
        _reports.append(report)
    try:
        yield report
    finally:
        with _lock:
            _reports.remove(report)
            if not _reports:
                _kernels.pop()._destroy()


def _register() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for name in costs.OPERATORS:
        kernel = functools.partial(_pass_on, name, getattr(torch.ops.c10d, name).default)
        # Every call goes through this dispatch key, and c10d has no kernels of its own there.
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


@outside_compiler
def _pass_on(name: str, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    below = keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    result = operator.redispatch(below, *args, **kwargs)
    place = [argument.name for argument in operator._schema.arguments].index("process_group")
    _count(costs.OPERATORS[name], args[:place], ProcessGroup.unbox(args[place]), args[place + 1 :])
    return result


def _count(collective: str, tensors: Any, group: ProcessGroup, options: Any) -> None:
    sent = costs.flat(tensors[-1])
    if not (known := costs.flat(tensors)) or known[0].is_meta:
        return
    backend = torch_groups.backend_name(group, known[0].device)
    nbytes = costs.sent(collective, sent, group, options, backend == "gloo")
    if (job := posting.job) is not None:
        kind, group, call = job.kind, job.group, job.work
        parts = [(why, remedies.of_ours(why), share) for why, share in job.plan.byte_shares.items()]
    elif sent and (of_payload := kind_of_payload(sent[0])):
        kind, call, parts = of_payload, None, [(None, None, 1.0)]
    else:
        kind, call = collective, None
        parts = [(*remedies.of_others(collective, known), 1.0)]
    ranks = torch_groups.global_ranks(group)
    with _lock:
        for report in _reports:
            report._add(
                kind, ranks, call, [(why, fix, nbytes * share) for why, fix, share in parts]
            )
