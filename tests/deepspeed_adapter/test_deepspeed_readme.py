"""What the README shows of this adapter, and the names that it promises."""

import json

from checks import largest
from deepspeed_runs import build, config, deepspeed, share_sent, train
from public_api import assert_pinned
from readme import snippet


def _step():
    train(build(config(stage=2) | json.loads("{" + snippet("DeepSpeed") + "}")))
    return share_sent("gradients"), share_sent("weights")


def test_the_snippet_sends_fp8(ranks):
    assert largest(ranks(2).run(_step)[0]) < 0.55


def _pinned():
    deepspeed()
    assert_pinned("msamp_deepspeed")


def test_public_names_and_signatures_are_pinned(ranks):
    ranks(2).run(_pinned)
