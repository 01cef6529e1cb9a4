"""Modules that have no file: MS-AMP's import paths, and those that released pickles name."""

import importlib.machinery
import sys
import types

_MS_AMP_PATHS = {
    "msamp.common.dtype": {"dtypes": "Dtypes QType"},
    "msamp.common.tensor": {
        "meta": "ScalingMeta",
        "tensor": "ScalingTensor TorchOverider",
        "tensor_dist": "TensorDist",
    },
    "msamp.fsdp": {
        "flat_param": "FP8FlatParamHandle",
        "fully_sharded_data_parallel": "FP8FullyShardedDataParallel",
        "replacer": "FsdpReplacer",
    },
    "msamp.nn": {"linear": "FP8Linear LinearReplacer"},
    "msamp.operators.dist_op": {"dist_op": "DistOp"},
    "msamp.optim": {"adamw": "FSDPAdamW LBAdamW"},
}


def add(path: str, **names: object) -> types.ModuleType:
    """Make a module of these names. Python then finds it among those already imported."""
    module = sys.modules[path] = types.ModuleType(path)
    spec = importlib.machinery.ModuleSpec(path, None)
    vars(module).update(names, __all__=list(names), __spec__=spec)
    return module


def add_ms_amp_paths(parent_name: str) -> None:
    """Call it at the end of a module. Each of its paths shows some of its names."""
    parent = sys.modules[parent_name]
    for child, names in _MS_AMP_PATHS[parent_name].items():
        shown = {name: getattr(parent, name) for name in names.split()}
        setattr(parent, child, add(f"{parent_name}.{child}", **shown))
