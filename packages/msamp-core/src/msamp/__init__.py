"""Low-precision distributed training on stock PyTorch."""

import importlib.metadata
from types import ModuleType as _ModuleType

from msamp import _pickled, ddp, distributed, nn, optim  # noqa: F401
from msamp._audit import audit
from msamp._compat.dist_op import DistOp
from msamp._compat.tensor_dist import TensorDist
from msamp._formats import Dtypes, Recipe
from msamp._local.steps import local_steps
from msamp._policy.exact import exact
from msamp._stats import reset_stats, sample_stats, stats
from msamp._switch.enable import decisions, enable
from msamp._switch.initialize import initialize
from msamp._tensor import ScalingMeta, ScalingTensor, cast, quantize
from msamp.nn import LinearReplacer, clip_grad_norm_
from msamp.optim import LBAdam, LBAdamW

try:
    __version__ = importlib.metadata.version("msamp-core")
except importlib.metadata.PackageNotFoundError:  # Run from a checkout, without an install.
    __version__ = "unknown"

__all__ = [
    "DistOp",
    "Dtypes",
    "LBAdam",
    "LBAdamW",
    "LinearReplacer",
    "Recipe",
    "ScalingMeta",
    "ScalingTensor",
    "TensorDist",
    "audit",
    "cast",
    "clip_grad_norm_",
    "ddp",
    "decisions",
    "distributed",
    "enable",
    "exact",
    "initialize",
    "local_steps",
    "nn",
    "optim",
    "quantize",
    "reset_stats",
    "sample_stats",
    "stats",
]


def __getattr__(name: str) -> _ModuleType:
    if name == "fsdp":  # On first use, since torch's FSDP is slow to import.
        return importlib.import_module("msamp.fsdp")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
