"""Which format to recommend, from measured or calculated speeds."""

from collections.abc import Mapping

CLEAR_WIN = 1.05
"""Closer than this, noise decides."""

WORTH_MORE_ERROR = {"e4m3": 1.15, "e2m1": 1.4}
"""How much faster than int8 a format must be. They have about 3 and 11 times its error."""


def recommend(speedups: Mapping[str, float]) -> str | None:
    """Return the format to use, given each one's speed against bf16. None if none is faster."""
    winners = [format for format, speedup in speedups.items() if speedup >= CLEAR_WIN]
    return max(winners, key=lambda f: speedups[f] / WORTH_MORE_ERROR.get(f, 1), default=None)
