"""Starting a script or a module as `python` does."""

import builtins
import functools
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msamp._bench.usage import UsageError


def prepare(path: str | None, module: str | None, arguments: Sequence[str]) -> Callable[[], None]:
    """Return what runs it. `runpy.run_path` would take its `__main__` away again at the end."""
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    as_main: Any = vars(runpy)["_run_module_as_main"]  # What the interpreter itself calls.
    if module is not None:
        path, folder, body = "-m", os.getcwd(), functools.partial(as_main, module)
    elif path is None:
        raise UsageError("expected a script, or -m and a module")
    elif pkgutil.get_importer(path) is not None:  # A folder or an archive with a __main__.py.
        folder, body = path, functools.partial(as_main, "__main__", False)
    else:
        file = os.path.join(os.getcwd(), path)
        try:
            source = Path(file).read_bytes()
        except OSError as error:
            raise UsageError(f"cannot open {path!r}: {error.strerror}") from error
        loader = importlib.machinery.SourceFileLoader("__main__", file)
        vars(main).update(__file__=file, __cached__=None, __loader__=loader)
        folder = os.path.dirname(os.path.realpath(file))
        body = functools.partial(_execute, source, file, main)

    def start() -> None:
        sys.argv, sys.modules["__main__"] = [path, *arguments], main
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = folder
        elif folder == path:
            sys.path.insert(0, folder)
        _forget_what_it_shadows(sys.path[0])
        try:
            body()
        except BaseException as error:
            _hide_our_frames(error.__traceback__)
            raise

    return start


def _forget_what_it_shadows(folder: str) -> None:
    """A script's own statistics.py comes before the standard library's, which torch has loaded."""
    for own in pkgutil.iter_modules([folder]):
        spec = getattr(sys.modules.get(own.name), "__spec__", None)
        is_standard = spec and spec.has_location and own.name in sys.stdlib_module_names
        if is_standard and spec != own.module_finder.find_spec(own.name, None):
            del sys.modules[own.name]


def _execute(source: bytes, file: str, main: types.ModuleType) -> None:
    exec(compile(source, file, "exec", dont_inherit=True), vars(main))


def _hide_our_frames(frames: types.TracebackType | None) -> None:
    """The interpreter still reports the error, so the exit status is its own."""
    kept = []
    while frames is not None:
        kept += [frames] * (frames.tb_frame.f_globals.get("__package__") != __package__)
        frames = frames.tb_next
    for each in reversed(kept):
        each.tb_next, frames = frames, each
    report = sys.excepthook
    sys.excepthook = lambda kind, error, _: report(kind, error.with_traceback(frames), frames)
