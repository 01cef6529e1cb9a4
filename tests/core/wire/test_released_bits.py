"""With one rank in each node and nearest rounding, results are those of release 0.1.1.

Blocks that span too much for E4M3 are the one exception, so here they stay E4M3.
"""

import json
from pathlib import Path
from unittest import mock

import pytest
import released_bits
from schedules import SCHEDULES, schedule

from msamp import _formats

RELEASED = json.loads((Path(__file__).parents[2] / "fixtures/collectives_0.1.1.json").read_text())


def _digests(name, lane_bytes):
    with schedule(name, lane_bytes), mock.patch.dict(_formats._ON_THE_WIRE, clear=True):
        return released_bits.digests()


@pytest.mark.parametrize(("name", "lane_bytes"), list(zip(SCHEDULES, [20_000, None], strict=True)))
@pytest.mark.parametrize("size", released_bits.SIZES)
def test_every_collective_gives_the_released_bits(ranks, size, name, lane_bytes):
    each = ranks(nodes=range(size)).run(_digests, name, lane_bytes)
    assert released_bits.of_all_ranks(each) == RELEASED[str(size)]
