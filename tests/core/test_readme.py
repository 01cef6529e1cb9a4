"""What the README shows and what the project promises."""

import re
from pathlib import Path

import pytest
import torch
from public_api import assert_pinned
from readme import snippet
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import msamp

ROOT = Path(__file__).parents[2]


def _step_with(title):
    names = {
        "model": torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Tanh()),
        "DistributedDataParallel": DistributedDataParallel,
        "fully_shard": fully_shard,
    }
    exec(snippet(title), names)
    names["model"](torch.ones(2, 128)).sum().backward()
    if "optimizer" in names:
        names["optimizer"].step()
    return [traffic["bytes_sent"] / traffic["bytes_if_exact"] for traffic in msamp.stats().values()]


@pytest.mark.parametrize("title", ["DDP", "FSDP"])
def test_the_snippet_sends_fp8(ranks, title):
    shares = ranks(2).run(_step_with, title)[0]
    assert shares
    assert max(shares) < 0.3


def test_public_names_and_signatures_are_pinned():
    assert_pinned("msamp")


def test_links_between_the_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
