"""Running the CPU's or the GPU's schedule over Gloo, with small chunks."""

import contextlib

import torch
import torch.distributed as dist

from msamp._wire.running.channel import channel_for, for_collectives, for_sends, open_channel

CPU = torch.device("cpu")
SCHEDULES = ["sends", "collectives"]


@contextlib.contextmanager
def schedule(name="sends", lane_bytes=None, group=None, device=CPU, **parts):
    """Give a group a channel of its own for the block. "collectives" is what NCCL gets."""
    tuning = {"sends": for_sends, "collectives": for_collectives}[name]()
    tuning = tuning._replace(lane_bytes=lane_bytes or tuning.lane_bytes)
    group = group or dist.group.WORLD
    before = channel_for(group, device).tuning
    try:
        yield open_channel(group, device, tuning=tuning, **parts)
    finally:
        if device.type == "cuda":  # The channel holds what the device may still be using.
            torch.cuda.synchronize(device)
        open_channel(group, device, tuning=before)
