"""What is installed, and what is wrong with it."""

import importlib.metadata
import importlib.util
import os
import platform
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import msamp
from msamp._bench.usage import UsageError
from msamp._kernels import backends
from msamp._wire.running.channel import checks_calls, forced_compression, scratch_bytes

_ADAPTERS = {"msamp-deepspeed": "deepspeed", "msamp-megatron": "megatron-core"}


def facts(device: torch.device) -> dict[str, str]:
    available = [name for name in ("gloo", "nccl") if dist.is_backend_available(name)]
    try:
        kernels = backends.describe(device)
    except (ImportError, ValueError):
        kernels = "none"
    found = {
        "msamp-core": f"{msamp.__version__} in {Path(msamp.__file__).parent}",
        "python": platform.python_version(),
        "torch": f"{torch.__version__} with {' and '.join(available)}",
        "triton": _version("triton") or "not installed",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "kernel back end": kernels,
    }
    for adapter, framework in _ADAPTERS.items():
        version = _version(adapter) or "not installed"
        found[adapter] = f"{version} ({framework}: {_version(framework) or 'not installed'})"
    return found


def problems(device: torch.device) -> list[str]:
    """Return each thing that is wrong, with its fix."""
    found = []
    if version := _version("msamp"):
        found.append(
            f"MS-AMP's own package (msamp {version}) is installed, and has the same import name. "
            "Run `pip uninstall msamp`, and then install msamp-core again."
        )
    ours = Path(msamp.__file__).resolve()
    for entry in dict.fromkeys(Path(entry or ".").resolve() for entry in sys.path):
        other = entry / "msamp" / "__init__.py"
        if other.exists() and other.resolve() != ours:
            found.append(
                f"Another package named msamp is in {entry}, and can shadow this one. Remove it."
            )
    if "msamp" in os.environ.get("LD_PRELOAD", ""):
        found.append(
            "LD_PRELOAD loads MS-AMP's library, which replaces NCCL's functions. Unset it."
        )
    found += _bad_settings(device)
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        found.append(
            "Triton is missing, so the GPU runs the slow reference kernels. Install triton."
        )
    for adapter, framework in _ADAPTERS.items():
        if _version(adapter) and not _version(framework):
            found.append(f"{adapter} is installed without {framework}. Install {framework}.")
    return found


def check(device: torch.device | None) -> None:
    """Raise if a setting would stop the collectives, or the kernels on `device`."""
    if found := _bad_settings(device):
        raise UsageError(found[0])


def _bad_settings(device: torch.device | None) -> list[str]:
    found = []
    for read in (
        lambda: device and backends.backend(device),
        checks_calls,
        forced_compression,
        scratch_bytes,
    ):
        try:
            read()
        except (ImportError, ValueError) as error:
            found.append(str(error))
    return found


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
