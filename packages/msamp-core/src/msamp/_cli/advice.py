"""Which format to recommend, from measured or calculated speeds, and what it costs."""

from collections.abc import Mapping

from msamp._formats import Recipe

CLEAR_WIN = 1.05
"""A smaller gain is not worth any error."""

WORTH_LEAVING_THE_DEFAULT = {"int8": 1.15, "e2m1": 1.4, "int2": 1.8}
"""How much faster than the default a format must be. Only the default keeps every small value."""

WORTH_LOCAL_STEPS = 2
"""How much faster than the recommended format they must be. They change what a step learns."""

LOCAL_STEPS = (
    "msamp.local_steps(model, optimizer). Each node then trains by itself between exchanges, and "
    "FSDP needs a mesh that shards inside a node. In our short runs that cost 6% to 25% of the "
    "loss from scratch, less with warm_up, and about 1% in fine-tuning. Compare your loss first."
)

_COSTS = {
    "int8": "It can halve the steps of a weight whose gradient is far below its neighbours'.",
    "e2m1": (
        "It has four times the default's error, 14%, and can freeze a weight whose gradient is "
        "far below its neighbours'. In our short runs it cost up to 0.14% of the loss with AdamW, "
        "and 1.2% with Muon. Compare your loss with the default's first."
    ),
    "int2": (
        "It adds unbiased noise of a third to a half of the gradient, and can drown a weight whose "
        "gradient is far below its neighbours'. With Muon it cost 4.6% of the loss in our short "
        "runs. Compare your loss with the default's first."
    ),
}


def recommend(speedups: Mapping[str, float]) -> str | None:
    """Return the format to use, given each one's speed against bf16. None if none is faster."""
    winners = [format for format, speedup in speedups.items() if speedup >= CLEAR_WIN]
    return max(
        winners, key=lambda f: speedups[f] / WORTH_LEAVING_THE_DEFAULT.get(f, 1), default=None
    )


def words_for(format: str) -> str:
    """Return a format as a user would ask for it, and its cost."""
    if format == Recipe().format:
        return "the default recipe."
    return f'Recipe(format="{format}"). {_COSTS[format]}'
