"""The few lines that `msamp run` prints at the end."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rich.filesize import decimal

from msamp._stats import stats
from msamp._switch.enable import OTHER_SWITCHES

if TYPE_CHECKING:
    from msamp._cli.run.models import Models


def say(lines: Iterable[str]) -> None:
    """The script's own output stays as it is, for whatever reads it."""
    sys.stderr.write("".join(f"msamp: {line}\n" for line in lines))


def lines(models: "Models") -> Iterator[str]:
    kinds = stats()
    sent, exact = (sum(k[key] for k in kinds.values()) for key in ("bytes_sent", "bytes_if_exact"))
    notes = [*models.notes, *(f"This is {how}" for how in _unused_switches(kinds))]
    if sent < exact:
        yield (
            f"rank 0 sent {decimal(sent)} in place of {decimal(exact)}, which saved "
            f"{decimal(exact - sent)} ({1 - sent / exact:.0%})."
        )
    else:
        yield "nothing was compressed."
        if not (kinds or notes):
            notes = ["No DDP or FSDP model has sent anything to another rank"]
    reasons = sum((Counter(kind["exact"]) for kind in kinds.values()), Counter[str]())
    if reasons:
        listed = ", ".join(f"{count:,} ({reason})" for reason, count in reasons.most_common())
        yield f"values that stayed exact, and why: {listed}."
    yield from (f"{note}." for note in dict.fromkeys(notes))


def _unused_switches(kinds: Iterable[str]) -> list[str]:
    """Trainers import DeepSpeed whether or not they use it, so it counts only once it is set up."""
    used = {
        "deepspeed.runtime": getattr(sys.modules.get("deepspeed.comm.comm"), "cdb", None),
        "megatron.core": sys.modules.get("megatron.core"),
    }
    on = {kind.partition("_")[0] for kind in kinds}
    return [
        how for name, how in OTHER_SWITCHES.items() if used[name] and name.split(".")[0] not in on
    ]
