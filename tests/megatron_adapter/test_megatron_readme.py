"""What the README shows of this adapter, and the names that it promises."""

from megatron_runs import Run, layout
from public_api import assert_pinned
from readme import snippet

import msamp


def _step():
    with layout():
        run = Run()
        exec(snippet("Megatron-Core"), {"model": run.model})
        run.train([0])
    return msamp.stats()["megatron_gradients"]


def test_the_snippet_sends_fp8(ranks):
    traffic = ranks(2).run(_step)[0]
    assert 0 < traffic["bytes_sent"] < 0.3 * traffic["bytes_if_exact"]


def test_public_names_and_signatures_are_pinned():
    assert_pinned("msamp_megatron")
