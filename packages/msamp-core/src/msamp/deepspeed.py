"""MS-AMP's `from msamp import deepspeed`: DeepSpeed, with the `initialize` of msamp-deepspeed."""

import importlib
from typing import Any

try:
    from msamp_deepspeed import initialize
except ModuleNotFoundError as error:
    if error.name not in ("msamp_deepspeed", "deepspeed"):
        raise
    raise ImportError(
        f"msamp.deepspeed needs msamp-deepspeed and deepspeed, but {error.name} is missing. From a "
        "checkout of msamp: pip install ./packages/msamp-core ./packages/msamp-deepspeed"
    ) from error

__all__ = ["initialize"]


def __getattr__(name: str) -> Any:
    if name.startswith("__") and name != "__version__":  # Or this would pass for its package.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("deepspeed"), name)
