"""Runs Megatron on a CPU, for tests and examples. Nothing else in this package needs it."""

import contextlib
from collections.abc import Iterator

import torch

from msamp_megatron import _stand_ins

__all__ = ["cpu_mode"]


@contextlib.contextmanager
def cpu_mode() -> Iterator[None]:
    """Stand in for the CUDA calls that Megatron makes, in the whole process, until the block ends.

    Build and train the model inside the block, on Gloo, with the local layer spec and
    `use_cpu_initialization=True`. Dropout draws from torch's CPU generator, and `torch.compile`
    is off.
    """
    with contextlib.ExitStack() as undo:
        for owner, name, stand_in in _stand_ins.stand_ins():
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, stand_in)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield
