"""Counts what this process has sent, for `msamp.stats()`."""

import threading
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Sample:
    """Sums over the values that one sampled call rounded. They stay on the device until read."""

    sums: list[Tensor] = field(default_factory=list)

    def add(self, values: Tensor, decoded: Tensor) -> None:
        """Compare values with what they became. A run with an overflow in it counts for nothing."""
        values, decoded = values.double(), decoded.double()
        nonzero = values != 0
        terms = (decoded - values).square(), values.square(), nonzero & (decoded == 0), nonzero
        sums = torch.stack([term.sum(dtype=torch.float64) for term in terms])
        self.sums.append(sums.where(sums.isfinite().all(), 0.0))


@dataclass
class _Traffic:
    calls: int = 0
    bytes_sent: int = 0
    bytes_if_exact: int = 0
    exact: Counter[str] = field(default_factory=Counter)
    sampled: dict[torch.device, Tensor] = field(default_factory=dict)

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {
            "calls": self.calls,
            "bytes_sent": self.bytes_sent,
            "bytes_if_exact": self.bytes_if_exact,
            "exact": dict(self.exact),
        }
        if self.sampled:
            sums = torch.stack([_read(sums) for sums in self.sampled.values()]).sum(dim=0)
            error, energy, flushed, nonzero = sums.tolist()
            report["error"] = (error / energy) ** 0.5 if energy else 0.0
            report["flushed"] = flushed / nonzero if nonzero else 0.0
        return report


_lock = threading.Lock()
_traffic: defaultdict[str, _Traffic] = defaultdict(_Traffic)
_sample_every: int | None = None
_calls_while_sampling: Counter[str] = Counter()


def stats(*, flat: bool = False) -> dict[str, Any]:
    """Return what this process has sent since `reset_stats`, for each kind of traffic.

    A kind is a collective's name, or an integration's label such as "ddp". Each has:

    - calls: how many collectives have finished (on a GPU: have been queued).
    - bytes_sent: what they sent to other ranks, scales included.
    - bytes_if_exact: what the same messages would have taken in the tensors' own dtype.
    - exact: for each reason, how many values were not rounded.
    - error, flushed (after `sample_stats`): the relative L2 error of rounding this rank's values
      once, and the share of its nonzero values that became zero.

    With `flat`, the result maps keys like "msamp/ddp/bytes_sent" to numbers, as loggers want.
    """
    with _lock:
        nested = {kind: traffic.report() for kind, traffic in _traffic.items()}
    return _flatten("msamp", nested) if flat else nested


def reset_stats() -> None:
    """Set everything in `stats()` back to zero."""
    with _lock:
        _traffic.clear()


def sample_stats(every: int | None) -> None:
    """Measure the rounding error in one of `every` calls of each kind. None turns it off."""
    global _sample_every
    if every is not None and (isinstance(every, bool) or not isinstance(every, int) or every < 1):
        raise ValueError(f"sample_stats expects a positive integer or None, but got {every!r}")
    _sample_every = every
    _calls_while_sampling.clear()


def sampling() -> int | None:
    return _sample_every


def start_sample(kind: str) -> Sample | None:
    """Return a `Sample` to fill, if this call is due for one."""
    if _sample_every is None:
        return None
    _calls_while_sampling[kind] += 1
    return None if (_calls_while_sampling[kind] - 1) % _sample_every else Sample()


def record(kind: str, bytes_sent: int, bytes_if_exact: int, exact: Mapping[str, int]) -> None:
    """Count one call."""
    with _lock:
        traffic = _traffic[kind]
        traffic.calls += 1
        traffic.bytes_sent += bytes_sent
        traffic.bytes_if_exact += bytes_if_exact
        traffic.exact.update(exact)


def keep(kind: str, sample: Sample) -> None:
    with _lock:
        sampled = _traffic[kind].sampled
        for sums in sample.sums:
            sampled[sums.device] = sampled.get(sums.device, 0) + sums


def _read(sums: Tensor) -> Tensor:
    if sums.is_cuda:
        torch.cuda.synchronize(sums.device)  # They were written on a side stream.
    return sums.cpu()


def _flatten(prefix: str, nested: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        key = f"{prefix}/{name}"
        flat |= _flatten(key, value) if isinstance(value, Mapping) else {key: value}
    return flat
