"""The modules of MS-AMP that have no file here. Each shows some names of the module above it."""

import importlib.machinery
import sys
import types

_PATHS = {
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


def add(parent_name: str) -> None:
    """Call it at the end of a module. Python then finds its paths among those already imported."""
    parent = sys.modules[parent_name]
    for child, names in _PATHS[parent_name].items():
        path = f"{parent_name}.{child}"
        module = sys.modules[path] = types.ModuleType(path, "One of MS-AMP's import paths.")
        vars(module).update({name: getattr(parent, name) for name in names.split()})
        vars(module).update(
            __all__=names.split(), __spec__=importlib.machinery.ModuleSpec(path, None)
        )
        setattr(parent, child, module)
