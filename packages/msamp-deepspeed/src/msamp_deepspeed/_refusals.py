"""DeepSpeed settings that cannot work with a level. They are refused before anything changes."""

from collections.abc import Mapping
from typing import Any

from deepspeed.runtime.zero.config import DeepSpeedZeroConfig, get_zero_config

_QUANTIZERS = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
)


def check(config: Mapping[str, Any], level: int, trains: bool) -> DeepSpeedZeroConfig:
    """Raise unless `level` works with the rest of the config. Return its ZeRO settings."""
    zero = get_zero_config(config)
    stage, state, weights = int(zero.stage), zero.offload_optimizer, zero.offload_param

    def refuse(found: object, what: str, why: str, works_up_to: int = 0) -> None:
        if found and level > works_up_to:
            other = f'set "opt_level" to "O{works_up_to}"' if works_up_to else "disable msamp"
            raise ValueError(
                f"msamp O{level} cannot work with {what}: {why}. Change that, or {other}"
            )

    refuse(
        stage == 0 and trains,  # A frozen reference model often gets the config at stage 0.
        "ZeRO stage 0",
        'it gathers sharded weights, so it needs a "zero_optimization" "stage" of 1, 2 or 3',
        2,
    )
    for key in _QUANTIZERS:
        refuse(getattr(zero, key), f'"{key}"', "ZeRO++ would quantize the same traffic")
    own_path = "it communicates and steps by paths of its own"
    refuse(zero.zenflow is not None, '"zenflow"', own_path)
    refuse(state and state.super_offload, '"super_offload"', own_path)
    refuse((config.get("compile") or {}).get("deepcompile"), '"deepcompile"', own_path)

    plain = "it needs Adam's moments as plain tensors"
    refuse(state and state.device == "nvme", '"offload_optimizer" to NVMe', plain, 1)
    partial = stage == 3 and state and state.device != "none" and state.ratio < 1
    refuse(partial, 'an "offload_optimizer" "ratio" below 1', "it steps a second optimizer", 1)
    refuse(zero.elastic_checkpoint, '"elastic_checkpoint"', plain, 1)

    if stage == 3:
        swapped = weights and weights.device == "nvme"
        refuse(swapped, '"offload_param" to NVMe', "the FP8 gather reads shards from memory", 2)
        twice = "its second copy would be cut from rounded weights"
        refuse(zero.zero_hpz_partition_size > 1, '"zero_hpz_partition_size"', twice, 2)
    return zero
