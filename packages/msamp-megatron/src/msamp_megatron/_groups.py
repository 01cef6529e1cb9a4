"""The `FP8Group` that Megatron's layers and buckets are given."""

import os

from msamp.distributed import FP8Group


class MegatronGroup(FP8Group):
    """Megatron waits for each asynchronous call, at the same point on all ranks."""

    @property
    def finishes_at_wait(self) -> bool:  # type: ignore[override]
        """With several hardware queues a waiting decode blocks nothing, so it is queued at once."""
        return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
