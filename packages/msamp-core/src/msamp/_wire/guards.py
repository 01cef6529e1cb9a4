"""What stands between a collective and the program around it: the compiler and the profiler."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_NOTHING = contextlib.nullcontext()


def outside_compiler(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, which would import the whole compiler with msamp."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


def runs_while_compiling(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.assume_constant_result`, which would import it too."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def labelled(name: str, suffix: str = "") -> contextlib.AbstractContextManager[Any]:
    """Name a block in the profiler, if that is running."""
    if torch._C._autograd._profiler_enabled():
        return torch.profiler.record_function(f"msamp::{name}{suffix}")
    return _NOTHING


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
