"""What the start-up hook runs when deepspeed is looked for. It needs only the standard library."""

import functools
import sys
from importlib.machinery import ModuleSpec
from typing import Any


def find_spec(hook: object) -> ModuleSpec | None:
    """Return deepspeed's own spec, with a loader that wraps `initialize` after the import."""
    # Only the finders after this one: a site directory that is read twice leaves two hooks.
    finders: list[Any] = sys.meta_path
    for finder in finders[finders.index(hook) + 1 :]:
        spec: ModuleSpec | None = getattr(finder, "find_spec", lambda *_: None)("deepspeed", None)
        if spec is not None:
            if hasattr(spec.loader, "exec_module"):
                _wrap_after_import(spec.loader)
            return spec
    return None


def _wrap_after_import(loader: Any) -> None:
    run = loader.exec_module

    def exec_module(module: Any) -> None:
        run(module)
        stock = vars(module).get("initialize") if module.__name__ == "deepspeed" else None
        if stock is not None and not hasattr(stock, "_msamp_stock"):
            module.initialize = _reading_the_flag(stock)

    loader.exec_module = exec_module


def _reading_the_flag(stock: Any) -> Any:
    @functools.wraps(stock)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        from msamp_deepspeed._initialize import initialize_with

        return initialize_with(stock, args, kwargs)

    vars(initialize)["_msamp_stock"] = stock
    return initialize
