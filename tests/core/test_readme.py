"""What the README shows and what the project promises."""

import re

import pytest
import torch
from checks import largest
from commands import ROOT, python
from public_api import assert_pinned
from readme import snippet
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import msamp


def _step_with(wrap):
    model = wrap(torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Tanh()))
    exec(snippet("One line"), {"model": model})
    model(torch.ones(2, 128)).sum().backward()
    return [traffic["bytes_sent"] / traffic["bytes_if_exact"] for traffic in msamp.stats().values()]


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
def test_the_snippet_sends_fp8(ranks, wrap):
    shares = ranks(2).run(_step_with, wrap)[0]
    assert shares
    assert largest(shares) < 0.3


def test_the_first_run_prints_what_the_manual_shows(tmp_path):
    page = (ROOT / "docs/start.md").read_text()
    script, shown = re.search(r"(?s)```python\n(.*?)```.*?first\.py\n(.*?)```", page).groups()
    (tmp_path / "first.py").write_text(script)
    assert python(tmp_path / "first.py", ranks=2).endswith(shown)


def test_public_names_and_signatures_are_pinned():
    assert_pinned("msamp")


def _parameters(signature):
    return re.findall(r"(?:^\(|, )(?!self\b)(\*{0,2}[a-z]\w*)", signature)


def test_the_reference_has_each_public_name_with_its_parameters():
    _, *sections = (ROOT / "docs/reference.md").read_text().split("\n## ")
    pages = dict(section.split("\n", 1) for section in sections)
    for line in (ROOT / "tests/public_api.txt").read_text().splitlines():
        path, signature = re.match(r"([\w.]+)(.*)", line.replace("FSDPAdam", "LBAdam")).groups()
        if signature.startswith(" = ") or "FP8Group." in path:  # Aliases, and torch's own methods.
            continue
        module = max((name for name in pages if path.startswith(f"{name}.")), key=len)
        shown = re.findall(rf"`{path.rpartition('.')[2]}(\(.*?\))?`", pages[module])
        assert shown, f"{path} is missing"
        if signature and module != "msamp_deepspeed":  # Its parameters are DeepSpeed's.
            assert _parameters(signature) in map(_parameters, shown), line


def test_links_between_the_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {target}#{anchor}"
