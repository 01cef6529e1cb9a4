"""Finds the NVLink domain of a GPU, by asking NVIDIA's management library, which the driver has.

torch's own detection sees only the GPUs in CUDA_VISIBLE_DEVICES, and Slurm often shows a rank one.
"""

import contextlib
import ctypes
import os
import socket
from collections.abc import Iterator
from ctypes import byref, c_uint, c_void_p
from typing import Any

import torch

# From nvml.h. A function returns zero on success.
_MAX_LINKS, _P2P_NVLINK, _P2P_OK, _SWITCH, _FABRIC_READY = 36, 2, 0, 2, 3


class _Fabric(ctypes.Structure):
    _fields_ = (
        ("cluster", ctypes.c_ubyte * 16),
        ("status", ctypes.c_int),
        ("clique", c_uint),
        ("state", ctypes.c_ubyte),
    )


def domain(device: torch.device) -> str | None:
    """Return a name that GPUs share if NVLink joins them. None: it has none, or none is known."""
    if device.type != "cuda" or os.environ.get("NCCL_P2P_DISABLE") == "1":
        return None
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return domain_of(nvml, f"GPU-{torch.cuda.get_device_properties(device).uuid}")


def domain_of(nvml: Any, uuid: str) -> str | None:
    """Try a fabric across hosts, then the host's NVSwitch, then direct links between GPUs."""
    if nvml.nvmlInit_v2():
        return None
    try:
        gpu, fabric, kind = c_void_p(), _Fabric(), c_uint()
        if nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), byref(gpu)):
            return None
        with contextlib.suppress(AttributeError):  # Drivers before 525 lack it.
            failed = nvml.nvmlDeviceGetGpuFabricInfo(gpu, byref(fabric))
            if not failed and fabric.state == _FABRIC_READY and any(fabric.cluster):
                return f"fabric {bytes(fabric.cluster).hex()} {fabric.clique}"
        for link in range(_MAX_LINKS):
            failed = nvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpu, link, byref(kind))
            if not failed and kind.value == _SWITCH:
                return f"switch of {socket.gethostname()}"
        linked = sorted(_uuid(nvml, each) for each in _reachable(nvml, gpu))
        return " ".join(linked) if len(linked) > 1 else None
    finally:
        nvml.nvmlShutdown()


def _reachable(nvml: Any, gpu: c_void_p) -> list[c_void_p]:
    found, status = [gpu], c_uint()
    others = [other for other in _gpus(nvml) if other.value != gpu.value]
    for known in found:  # It grows.
        for other in list(others):
            failed = nvml.nvmlDeviceGetP2PStatus(known, other, _P2P_NVLINK, byref(status))
            if not failed and status.value == _P2P_OK:
                others.remove(other)
                found.append(other)
    return found


def _gpus(nvml: Any) -> Iterator[c_void_p]:
    nvml.nvmlDeviceGetCount_v2(byref(count := c_uint()))
    for index in range(count.value):
        if not nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(gpu := c_void_p())):
            yield gpu


def _uuid(nvml: Any, gpu: c_void_p) -> str:
    nvml.nvmlDeviceGetUUID(gpu, text := ctypes.create_string_buffer(96), len(text))
    return text.value.decode()
