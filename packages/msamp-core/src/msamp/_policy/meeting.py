"""Finding out whether all ranks of a group have come to one place, with no risk of a hang."""

import time
import weakref

import torch.distributed as dist
from torch.distributed import ProcessGroup

from msamp._wire.calls import real_group

PATIENCE = 20.0
"""Seconds. Each meeting in a row that others do not come to leaves a quarter of them."""


class Meeting:
    """It goes through the group's store, so ranks that never come are not disturbed.

    Args:
        name: Tells it from the group's other meetings.
    """

    def __init__(self, group: ProcessGroup | None, name: str) -> None:
        self._group, self._name, self._misses = weakref.proxy(real_group(group)), name, 0

    def all_come(self, topic: str = "") -> bool:
        """Wait a while for all ranks to call this with `topic`. If one gets True, they all do."""
        deadline = time.monotonic() + max(PATIENCE * 0.25**self._misses, 0.01)
        store = self._store()
        while not (met := self._attend(store, topic, deadline)) and time.monotonic() < deadline:
            pass  # Another rank gave up, but may come again.
        self._misses = 0 if met else self._misses + 1
        return met

    def is_awaited(self) -> bool:
        """Return whether another rank has come, with no topic."""
        store = self._store()
        return store.add(f"{int(store.compare_set('round', '', '0'))} count ", 0) > 0

    def _store(self) -> dist.Store:
        return dist.PrefixStore(f"msamp-meeting/{self._name}/", self._group.get_group_store())

    def _attend(self, store: dist.Store, topic: str, deadline: float) -> bool:
        number = int(store.compare_set("round", "", "0"))
        count, outcome, size = f"{number} count {topic}", f"{number} outcome", self._group.size()
        is_last, pause = store.add(count, 1) == size, 1e-4
        while not (is_last or store.check([outcome]) or time.monotonic() > deadline):
            time.sleep(pause := min(2 * pause, 0.02))
        # The first to write decides, so no rank can leave a meeting that the others go on from.
        met = store.compare_set(outcome, "", "all" if is_last else "some") == b"all"
        store.compare_set("round", str(number), str(number + 1))
        if met and store.add(count, 1) == 2 * size:
            store.delete_key(count)
            store.delete_key(outcome)
        return met
