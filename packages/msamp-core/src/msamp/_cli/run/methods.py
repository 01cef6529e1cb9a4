"""Learning of a call for which the script's framework has no hook."""

import functools
from collections.abc import Callable
from typing import Any

from msamp._wire.guards import outside_compiler


def before(kind: type, name: str, call: Callable[[Any], object]) -> None:
    stock, call = getattr(kind, name), outside_compiler(functools.partial(call))

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        call(self)
        return stock(self, *args, **kwargs)

    setattr(kind, name, method)
