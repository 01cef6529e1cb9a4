"""Finds the GPUs that NVLink, or AMD's xGMI, joins to this one, by asking the driver.

torch's own detection sees only the GPUs in CUDA_VISIBLE_DEVICES, and Slurm often shows a rank one.
"""

import contextlib
import ctypes
import os
import socket
from pathlib import Path
from typing import Any

import pynvml
import torch

_AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")


def domain(device: torch.device) -> str | None:
    """Return a name that GPUs share if NCCL can use such links between them, or None."""
    if device.type != "cuda" or _is("NCCL_P2P_DISABLE", "1") or _is("NCCL_P2P_LEVEL", "0", "LOC"):
        return None
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return _xgmi_hive(gpu)
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.uuid}")
            return _rack(handle) or _switch(handle) or _bridged(handle)
        finally:
            pynvml.nvmlShutdown()
    return None


def _is(variable: str, *values: str) -> bool:
    return os.environ.get(variable, "").strip().upper() in values


def _host() -> str:
    """As NCCL tells hosts apart. Containers on two machines may have one name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return os.environ.get("NCCL_HOSTID") or f"{socket.gethostname()} {boot.read_text()}"


def _rack(handle: Any) -> str | None:
    """NCCL's NVLink between hosts needs cuMem, and can be switched off."""
    if _is("NCCL_MNNVL_ENABLE", "0") or _is("NCCL_CUMEM_ENABLE", "0"):
        return None
    fabric = pynvml.c_nvmlGpuFabricInfo_t()
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(fabric))
    cluster = bytes(fabric.clusterUuid)
    is_ready = fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and any(cluster)
    return f"fabric {cluster.hex()} {fabric.cliqueId}" if is_ready else None


def _switch(handle: Any) -> str | None:
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with contextlib.suppress(pynvml.NVMLError):  # The GPU has no such link, or it is down.
            far_end = pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link)
            if far_end == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                return f"switch of {_host()}"
    return None


def _bridged(handle: Any) -> str | None:
    """Name the GPUs that direct links lead to, also by way of others."""
    gpus = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):  # Another job's.
            other = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus[pynvml.nvmlDeviceGetUUID(other)] = other
    found = [pynvml.nvmlDeviceGetUUID(handle)]
    for known in found:  # It grows.
        found += [uuid for uuid in gpus if uuid not in found and _linked(gpus[known], gpus[uuid])]
    return f"{sorted(found)} of {_host()}" if len(found) > 1 else None


def _linked(first: Any, second: Any) -> bool:
    with contextlib.suppress(pynvml.NVMLError):
        status = pynvml.nvmlDeviceGetP2PStatus(first, second, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return bool(status == pynvml.NVML_P2P_STATUS_OK)
    return False


def _xgmi_hive(gpu: Any) -> str | None:
    """The driver lists each GPU with its PCI address, whose last three bits number partitions."""
    address = gpu.pci_domain_id, gpu.pci_bus_id << 5 | gpu.pci_device_id
    for file in _AMD_TOPOLOGY.glob("*/properties"):
        with contextlib.suppress(OSError, KeyError):  # Another job's, or a CPU.
            facts = {
                key: int(value) for key, value in map(str.split, file.read_text().splitlines())
            }
            if (facts["domain"], facts["location_id"] >> 3) == address and facts["hive_id"]:
                return f"hive {facts['hive_id']} of {_host()}"
    return None
