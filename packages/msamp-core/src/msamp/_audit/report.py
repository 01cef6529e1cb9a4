"""What `msamp.audit` has counted, as a table and as a dict."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msamp._wire.gate import is_eight_bits


@dataclass
class _Row:
    nbytes: float = 0
    calls: int = 0
    seen: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)


class Report:
    """The bytes that this process has sent, for each kind of traffic and each group."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, Sequence[int], str | None, str | None], _Row] = {}

    def as_dict(self) -> dict[str, Any]:
        """Return `bytes`, `compressed_bytes`, and the `rows` from the largest down.

        A row has its `kind`, its `group`'s ranks, `calls`, `bytes`, whether those were
        `compressed`, and if not the `reason` and the `switch` that would do it, or None. Under
        int2, a compressed row has a `reason` if it had 8 bits.
        """
        rows: list[dict[str, Any]] = [
            {
                "kind": kind,
                "group": list(ranks),
                "calls": row.calls,
                "bytes": round(row.nbytes),
                "compressed": reason is None or is_eight_bits(reason),
                "reason": reason,
                "switch": switch,
            }
            for (kind, ranks, reason, switch), row in list(self._rows.items())
        ]
        return {
            "bytes": sum(row["bytes"] for row in rows),
            "compressed_bytes": sum(row["bytes"] for row in rows if row["compressed"]),
            "rows": sorted(rows, key=lambda row: -row["bytes"]),
        }

    def __repr__(self) -> str:
        found = self.as_dict()
        table = [("kind", "group", "calls", "bytes", "compressed")]
        table += [
            (row["kind"], _ranks(row["group"]), f"{row['calls']:,}", f"{row['bytes']:,}", _why(row))
            for row in found["rows"]
        ]
        kind, group, calls, nbytes, _ = (max(map(len, c)) for c in zip(*table, strict=True))
        lines = [
            f"{a:<{kind}}  {b:<{group}}  {c:>{calls}}  {d:>{nbytes}}  {e}"
            for a, b, c, d, e in table
        ]
        share = 100 * found["compressed_bytes"] // max(found["bytes"], 1)
        return "\n".join([*lines, f"{found['bytes']:,} bytes sent, {share}% of them compressed"])

    def _add(
        self,
        kind: str,
        ranks: Sequence[int],
        call: object,
        parts: Sequence[tuple[str | None, str | None, float]],
    ) -> None:
        """Count a transfer. `call` stands for one of ours, which may make several."""
        for reason, switch, nbytes in parts:
            row = self._rows.setdefault((kind, ranks, reason, switch), _Row())
            row.nbytes += nbytes
            row.calls += call not in row.seen
            if call is not None:
                row.seen.add(call)


def _ranks(ranks: list[int]) -> str:
    listed = ranks if len(ranks) <= 4 else [*ranks[:2], "...", ranks[-1]]
    return ",".join(map(str, listed))


def _why(row: dict[str, Any]) -> str:
    remedy = f": use {row['switch']}" if row["switch"] else ""
    return ", ".join(filter(None, ["yes" if row["compressed"] else "no", row["reason"]])) + remedy
