"""Names in whole models that release 0.2.0 pickled at O2. They do nothing, and let those load."""


class _Mark:
    pass


def _check_layout(module: object, args: object) -> None:
    pass


_check_autocast = _check_layout
