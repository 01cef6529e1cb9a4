"""DeepSpeed settings that cannot work with msamp's. They are refused before anything changes."""

from collections.abc import Mapping
from typing import Any

from deepspeed.runtime.zero.config import DeepSpeedZeroConfig, get_zero_config

from msamp_deepspeed._config import Section

_QUANTIZERS = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
)


def check(config: Mapping[str, Any], section: Section, trains: bool) -> DeepSpeedZeroConfig:
    """Raise unless the section works with the rest of the config. Return its ZeRO settings."""
    zero = get_zero_config(config)
    stage, state, weights = int(zero.stage), zero.offload_optimizer, zero.offload_param

    on = {
        "optimizer": section.has_low_bit_adam,
        "weights": section.rounds_weights,
        "expert_parallel": section.expert_parallel,
        None: True,
    }

    def refuse(found: object, what: str, why: str, key: str | None = None) -> None:
        """`key` is the part of msamp that cannot work with it. None: any part."""
        if found and on[key]:
            other = f'set "{key}" to false' if key else "disable msamp"
            if key and getattr(section, key) is None:
                other += f', or "opt_level" to "O{2 if key == "weights" else 1}"'
            raise ValueError(
                f"msamp O{section.level} cannot work with {what}: {why}. Change that, or {other}"
            )

    refuse(
        stage == 0 and trains,  # A frozen reference model often gets the config at stage 0.
        "ZeRO stage 0",
        'it gathers sharded weights, so it needs a "zero_optimization" "stage" of 1, 2 or 3',
        "weights",
    )
    for key in _QUANTIZERS:
        refuse(getattr(zero, key), f'"{key}"', "ZeRO++ would quantize the same traffic")
    backend = str((config.get("expert_parallel") or {}).get("comm_backend")).lower()
    refuse(
        backend == "deepep", "DeepEP", "it sends tokens by kernels of its own", "expert_parallel"
    )
    own_path = "it communicates and steps by paths of its own"
    refuse(zero.zenflow is not None, '"zenflow"', own_path)
    refuse(state and state.super_offload, '"super_offload"', own_path)
    refuse((config.get("compile") or {}).get("deepcompile"), '"deepcompile"', own_path)

    plain = "it needs Adam's moments as plain tensors"
    refuse(state and state.device == "nvme", '"offload_optimizer" to NVMe', plain, "optimizer")
    partial = stage == 3 and state and state.device != "none" and state.ratio < 1
    refuse(
        partial,
        'an "offload_optimizer" "ratio" below 1',
        "it steps a second optimizer",
        "optimizer",
    )
    refuse(zero.elastic_checkpoint, '"elastic_checkpoint"', plain, "optimizer")

    if stage == 3:
        swapped = weights and weights.device == "nvme"
        refuse(swapped, '"offload_param" to NVMe', "our gather reads shards from memory", "weights")
        twice = "its second copy would be cut from rounded weights"
        refuse(zero.zero_hpz_partition_size > 1, '"zero_hpz_partition_size"', twice, "weights")
    return zero
