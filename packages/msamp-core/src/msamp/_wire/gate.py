"""The gate: whether values are rounded, with which codec or for which reason not.

Collectives, rows and sends all ask `decide`. Each rank can answer from what all of them know.
`msamp._stats` counts the answers.
"""

import functools
from dataclasses import dataclass

import torch

from msamp._formats import FLOAT_DTYPES, Codec, Recipe

SUMS = ("SUM", "AVG")

SWITCHED_OFF, NVLINKED = "MSAMP_COMPRESS=0", "one NVLink domain"
IN_DOMAIN, MORE_THAN_STOCK = "inside a fast domain", "more bytes than stock"
"""The reasons that come from the links."""

TOO_FEW, SHORT_ROWS, VECTOR = "below min_numel", "short rows", "one-dimensional"

IN_EIGHT_BITS = "in 8 bits: "
"""A reason that starts so is one for the default format in place of int2, and not for exactness."""
EIGHT_BITS = Codec.of(Recipe(), 1)


def is_eight_bits(reason: str | None) -> bool:
    return reason is not None and reason.startswith(IN_EIGHT_BITS)


@dataclass(frozen=True)
class Exact(Recipe):
    """A recipe that rounds nothing. Sums are still made in float32. `stats()` has the reason."""

    __module__ = "msamp.distributed.policy"

    reason: str = "asked for"


def decide(
    recipe: Recipe,
    dtype: torch.dtype,
    numel: float,
    *,
    ranks: int = 2,
    op: str | None = None,
    width: int = 0,
    off: str | None = None,
) -> Codec | str:
    """Return the codec of `numel` values, or the reason why they travel exact.

    Args:
        op: The operator, if they are reduced.
        width: The length of a row, if blocks have to keep to rows.
        off: Why nothing is rounded on these links, or at the moment.
    """
    if isinstance(recipe, Exact):
        return recipe.reason
    if dtype not in FLOAT_DTYPES:
        return f"dtype {str(dtype).removeprefix('torch.')}"
    if op not in (None, *SUMS):
        return f"op {op}"
    codec = Codec.of(recipe, ranks).by_rows(width)
    if width and codec.bytes_a_value >= 2:
        return SHORT_ROWS
    if ranks == 1:
        return "group of one"
    return TOO_FEW if numel < max(recipe.min_numel, 1) else off or codec


@functools.lru_cache(4096)
def why_exact(recipe: Recipe, dtype: torch.dtype, numel: float, **more: object) -> str | None:
    """`decide`, for a caller that needs no codec."""
    verdict = decide(recipe, dtype, numel, **more)  # type: ignore[arg-type]
    return verdict if isinstance(verdict, str) else None
