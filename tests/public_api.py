"""Lists a package's public names with their parameters, to compare with `public_api.txt`.

A line there is a promise. To add a name, add the line that the failing test prints.
"""

import importlib
import inspect
import pkgutil
from pathlib import Path


def _parameters(function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty, default=_default(p)) for p in signature.parameters.values()
    ]
    return str(inspect.Signature(bare))


def _default(parameter):
    """Most reprs change with torch's or Python's version, so only plain defaults are shown."""
    plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
    return parameter.default if plain or parameter.default is parameter.empty else ...


def _describe(path, value):
    if not inspect.isclass(value):
        yield path + (_parameters(value) if inspect.isfunction(value) else "")
        return
    yield path + (_parameters(value.__init__) if "__init__" in vars(value) else "")
    # Inherited names are a public base's promise. torch also patches `step` into subclasses.
    hidden = [base for base in value.__bases__ if base.__module__.startswith("msamp.optim._")]
    public = [base for base in value.__mro__[1:] if base not in hidden]
    for name in {name for each in (value, *hidden) for name in vars(each)}:
        if not name.startswith("_") and not any(name in vars(base) for base in public):
            yield from _describe(f"{path}.{name}", getattr(value, name))


def listing(package):
    root = importlib.import_module(package)
    walked = (module.name for module in pkgutil.walk_packages(root.__path__, f"{package}."))
    names = [name for name in (package, *walked) if "._" not in name and name != "msamp.deepspeed"]
    seen, lines = {}, set()
    # These come first, since `msamp` repeats some of their names.
    homes = {"msamp.nn": 0, "msamp.optim": 0}
    for module in map(importlib.import_module, sorted(names, key=lambda n: (homes.get(n, 1), n))):
        for name in getattr(module, "__all__", ()):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if seen.setdefault(id(value), path) != path:
                lines.add(f"{path} = {seen[id(value)]}")
            elif not inspect.ismodule(value):
                lines.update(_describe(path, value))
    return {line.replace("=Ellipsis", "=...") for line in lines}


def assert_pinned(package):
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    pinned, found = {line for line in lines if line.startswith(f"{package}.")}, listing(package)
    assert not pinned - found, f"broken promises: {sorted(pinned - found)}"
    assert not found - pinned, f"public but not pinned: {sorted(found - pinned)}"
