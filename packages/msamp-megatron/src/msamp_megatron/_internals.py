"""Every use of a name that Megatron does not document, with a check that it is still there."""

import importlib.metadata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.pipeline_parallel import p2p_communication
from megatron.core.tensor_parallel import random
from megatron.core.transformer import torch_norm
from megatron.core.transformer.moe import moe_utils
from torch import Tensor, nn

TESTED_VERSIONS = "0.15 to 0.21"


@dataclass(frozen=True)
class Slot:
    """An attribute, such as a process group, that Megatron reads anew at each use."""

    owner: Any
    name: str

    def get(self) -> Any:
        return _get(self.owner, self.name)

    def set(self, value: Any) -> None:
        setattr(self.owner, self.name, value)


@dataclass(frozen=True)
class Bucket:
    """One of the flat buffers that Megatron's DistributedDataParallel communicates."""

    grads: Tensor
    weights: Tensor | None
    """What the distributed optimizer gathers. None without that optimizer."""
    spans: dict[nn.Parameter, slice]
    """Where each parameter lies in both. Between them is padding."""
    weights_slot: Slot


@dataclass(frozen=True)
class BucketGroup:
    """Buckets that are communicated in one call."""

    buckets: list[Bucket]
    slot: Slot
    between_instances: Slot | None
    """With several instances of the distributed optimizer, the group that joins them."""
    after_gather: Slot | None
    """The method that copies the buckets' weights to parameters that are not views of them."""


def layer_slot(layer: nn.Module) -> Slot:
    return Slot(layer, "tp_group")


def communicate_slot() -> Slot:
    """The one method through which the schedules send and receive."""
    return Slot(_get(p2p_communication, "P2PCommunicator"), "_communicate")


def bucket_groups(ddp: Any) -> Iterator[BucketGroup]:
    indices: dict[nn.Parameter, tuple[int, ...]] = {}
    for buffer in _get(ddp, "buffers") + _get(ddp, "expert_parallel_buffers"):
        indices |= _get(buffer, "param_index_map")  # A bucket's own map leaves the padding out.
    config = ddp.ddp_config
    for group in _get(ddp, "bucket_groups") + _get(ddp, "expert_parallel_bucket_groups"):
        name, between = "data_parallel_group", None
        if config.use_distributed_optimizer:
            name = "intra_distributed_optimizer_instance_group"
            if config.num_distributed_optimizer_instances > 1:
                between = Slot(group, "inter_distributed_optimizer_instance_group")
        buckets = [_bucket(bucket, indices) for bucket in _get(group, "buckets")]
        after = Slot(group, "_post_param_sync") if hasattr(group, "_post_param_sync") else None
        yield BucketGroup(buckets, Slot(group, name), between, after)


def has_layer_wise_buckets(ddp: Any) -> bool:
    """Return whether some buckets are sharded, or not, against what the config says."""
    sharded = ddp.ddp_config.use_distributed_optimizer
    return any(
        (group.num_optimizer_shards is not None) != sharded
        for group in _get(ddp, "bucket_groups") + _get(ddp, "expert_parallel_bucket_groups")
        if hasattr(group, "num_optimizer_shards")
    )


def has_expert_buckets(ddp: Any) -> bool:
    return bool(_get(ddp, "expert_parallel_bucket_groups"))


def is_part_of_its_master(param: nn.Parameter) -> bool:
    """On an owner of `param`: whether the optimizer may keep only its remainder as the master."""
    return getattr(param, "main_param", param) is None


def rng_fork() -> tuple[Any, str]:
    return _place(_get(random, "CudaRNGStatesTracker"), "fork")


def cuda_rng_state_accessors() -> list[tuple[Any, str]]:
    return [_place(random, "_get_cuda_rng_state"), _place(random, "_set_cuda_rng_state")]


def router_matmul() -> tuple[Any, str]:
    """Some releases leave this name undefined without Transformer Engine."""
    return moe_utils, "te_general_gemm"


def rotary_torch() -> tuple[Any, str]:
    return _place(rotary_pos_embedding, "torch")


def torch_norm_constructor() -> tuple[Any, str]:
    return _place(_get(torch_norm, "WrappedTorchNorm"), "__new__")


def _place(owner: Any, name: str) -> tuple[Any, str]:
    _get(owner, name)
    return owner, name


def _bucket(bucket: Any, indices: dict[nn.Parameter, tuple[int, ...]]) -> Bucket:
    offset = _get(bucket, "offset")
    spans = {
        param: slice(indices[param][0] - offset, indices[param][1] - offset)
        for param in _get(bucket, "params_list")
    }
    weights = Slot(bucket, "param_data")
    return Bucket(_get(bucket, "grad_data"), weights.get(), spans, weights)


def _get(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        raise RuntimeError(
            f"msamp-megatron needs {owner_name}.{name}, which is missing in megatron-core "
            f"{importlib.metadata.version('megatron-core')}. It is tested with {TESTED_VERSIONS}"
        )
    return getattr(owner, name)
