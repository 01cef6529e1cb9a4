"""Compressed ZeRO from one flag in DeepSpeed's config."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from msamp_deepspeed._initialize import initialize

__all__ = ["initialize"]


# The start-up hook imports this package in the middle of `import deepspeed`, so it loads lazily.
def __getattr__(name: str) -> Any:
    if name == "initialize":
        from msamp_deepspeed._initialize import initialize

        return initialize
    if name == "__version__":
        import importlib.metadata

        return importlib.metadata.version("msamp-deepspeed")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
