"""MS-AMP's `DistUtil`."""

import torch.distributed as dist

__all__ = ["DistUtil"]


class DistUtil:
    """The default group's size and this process's rank, with or without a group."""

    @staticmethod
    def get_world_size() -> int:
        return dist.get_world_size() if dist.is_initialized() else 1

    @staticmethod
    def get_rank() -> int:
        return dist.get_rank() if dist.is_initialized() else 0

    @staticmethod
    def is_main_process() -> bool:
        return DistUtil.get_rank() == 0
