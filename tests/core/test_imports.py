"""Importing msamp has no side effects, and MS-AMP's import paths work."""

import subprocess
import sys

import msamp

SNAPSHOT = """
import importlib, pkgutil, sys
import torch, torch.distributed.fsdp, torch.nn.parallel

def snapshot():
    modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] == "torch"]
    classes = [c for m in modules for c in list(vars(m).values()) if issubclass(type(c), type)]
    owners = modules + classes
    return {(id(o), name): (o, value) for o in owners for name, value in list(vars(o).items())}

# These patch torch themselves.
import torch._dynamo, torch.distributed.checkpoint, torch.distributed.tensor.parallel
before = snapshot()
import msamp
for module in pkgutil.walk_packages(msamp.__path__, "msamp."):
    theirs = module.name.startswith(("msamp.deepspeed", "msamp.integrations."))
    if "._" not in module.name and not theirs:
        importlib.import_module(module.name)
after = snapshot()
print([key[1] for key, (_, value) in before.items() if after[key][1] is not value])
print(sorted({"deepspeed", "megatron", "lightning", "transformers"} & sys.modules.keys()))
"""


def test_importing_every_public_module_changes_no_attribute_of_torch():
    done = subprocess.run(
        [sys.executable, "-c", SNAPSHOT], capture_output=True, text=True, timeout=200
    )
    # The one entry is torch.load's allow-list, to which `add_safe_globals` adds our stored classes.
    assert done.stdout.splitlines() == ["['_marked_safe_globals_set']", "[]"], done.stderr


def test_ms_amps_paths_lead_to_the_same_objects():
    from msamp.common.dtype import Dtypes
    from msamp.common.tensor import ScalingMeta, ScalingTensor, TensorDist
    from msamp.common.utils import DistUtil
    from msamp.operators.dist_op import DistOp

    for found in (Dtypes, ScalingMeta, ScalingTensor, TensorDist, DistOp):
        assert getattr(msamp, found.__name__) is found
    assert (DistUtil.get_rank(), DistUtil.get_world_size()) == (0, 1)
