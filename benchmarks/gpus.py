"""Several NCCL ranks on the GPUs of one host."""

import os

import torch


def gpu_of(rank: int) -> torch.device:
    """Select a GPU for one of this host's ranks. Call it before the process first uses NCCL.

    NCCL is told that they are separate hosts, so that they may share a GPU and pose as nodes.
    """
    os.environ.update(
        NCCL_HOSTID=f"msamp-{rank}",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NCCL_MNNVL_ENABLE="0",
        NCCL_NVLS_ENABLE="0",
    )
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    return device
