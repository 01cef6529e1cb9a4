"""The engine's environment variables, and how it is tuned for each kind of transport."""

import os
from typing import NamedTuple


def _switch(name: str) -> bool | None:
    """Return an environment variable that is 0 or 1, or None if it is not set."""
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{name} must be 0 or 1, but is {value!r}")
    return value in ("1", "true") if value else None


def forced_compression() -> bool | None:
    """Return whether the user has forced compression on or off. None: the topology decides."""
    return _switch("MSAMP_COMPRESS")


def checks_calls() -> bool:
    return bool(_switch("MSAMP_CHECK"))


def scratch_bytes() -> int:
    """Return the most scratch that a group keeps on a GPU."""
    value = os.environ.get("MSAMP_SCRATCH_MIB", "").strip() or "256"
    if not (value.isdecimal() and 32 <= int(value) <= 65536):
        raise ValueError(
            f"MSAMP_SCRATCH_MIB must be a whole number from 32 to 65536, but is {value!r}"
        )
    return int(value) << 20


class Tuning(NamedTuple):
    lanes: int
    """How many chunks are in flight."""
    lane_bytes: int
    """The scratch of one chunk."""
    collectives: bool
    """Whether transfers are the back end's collectives, rather than sends and receives."""


def for_collectives() -> Tuning:
    """Chunks are as large as can be, since each costs the host several launches.

    Three keep a link busy: one is on it while one is prepared and one is decoded.
    """
    return Tuning(3, scratch_bytes() // 3 >> 21 << 21, collectives=True)


def for_sends() -> Tuning:
    """A CPU's chunks are small enough to stay in its cache between their steps."""
    return Tuning(4, 8 << 20, collectives=False)
