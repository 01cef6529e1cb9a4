"""What the two files that use FSDP's private names share.

Compression is switched on by giving single objects a subclass. Torch's classes are not changed.
"""

import torch

FULL_PARAMETERS = "full parameters"
"""Why a gather is exact when its result is read or saved, rather than trained with."""

TESTED = f"msamp.fsdp is tested with torch 2.11 to 2.16, but this is {torch.__version__}"


def require(owner: object, names: str) -> None:
    for name in names.split():
        # dir() runs no property, and sees past the wrapper's forwarding to its module.
        if name not in dir(owner):
            raise RuntimeError(f"FSDP's {type(owner).__name__} has no {name}. {TESTED}")
