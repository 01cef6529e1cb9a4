"""What a switch leaves in the process, and the way that a gradient takes."""

import gc
import re
import sys
import threading
from pathlib import Path
from unittest import mock

import fsdp_runs as runs
import pytest
import torch
from checks import error, normal
from commands import ROOT
from torch import nn
from torch.nn.modules import module as all_modules
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_pre_hooks
from wrappers import each_wrapper, wrapped

import msamp
from msamp._wire.running_sums import RunningSums


def _traces(model):
    global_hooks = (
        all_modules._global_module_registration_hooks,
        all_modules._global_forward_pre_hooks,
        _global_optimizer_pre_hooks,
    )
    return {
        "global hooks": [len(hooks) for hooks in global_hooks],
        "threads": [thread for thread in threading.enumerate() if thread.name == "msamp"],
        "modules": [(len(m._forward_pre_hooks), sorted(vars(m))) for m in model.modules()],
        "parameters": [len(p._backward_hooks or ()) for p in model.parameters()],
    }


def _on_and_off(wrapper):
    gc.collect()
    model = wrapped(runs.gpt(), wrapper)
    for _ in range(2):
        model(runs.batch(0)).backward()
    msamp.enable(nn.Identity()).disable()  # It ends the threads of earlier tests.
    before = _traces(model)
    with mock.patch.object(gc, "get_objects", side_effect=AssertionError):
        for _ in range(3):
            handle = msamp.enable(model)
            for _ in range(2):
                model(runs.batch(0)).backward()
            assert _traces(model) != before
            handle.disable()
    with mock.patch.object(RunningSums, "before_accumulating", side_effect=AssertionError):
        model(runs.batch(0)).backward()
    assert _traces(model) == before
    assert (before["global hooks"], before["threads"]) == ([0, 0, 0], [])


@each_wrapper
def test_disable_leaves_nothing(ranks, wrapper):
    ranks.close()  # Earlier tests have left models switched on.
    ranks(2).run(_on_and_off, wrapper)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_model_that_is_switched_on_can_be_scripted():
    handle = msamp.enable(model := nn.Sequential(nn.Linear(4, 4)))
    assert error(torch.jit.script(model)(normal(2, 4)), model(normal(2, 4))) == 0
    handle.disable()


def _files_of_a_gradient():
    source, seen, watching = str(Path(msamp.__file__).parent), set(), []

    def note(frame, event, argument):
        if watching and frame.f_code.co_filename.startswith(source):
            seen.add(frame.f_code.co_filename.removeprefix(source + "/"))

    msamp.enable(nn.Identity()).disable()
    threading.setprofile(note)
    handle = msamp.enable(model := DistributedDataParallel(nn.Linear(128, 128)))
    for step in range(4):
        loss = model(normal(4, 128)).sum()
        watching += [True] * (step == 3)
        sys.setprofile(note)
        loss.backward()
        sys.setprofile(None)
        model.zero_grad()
    watching.clear()
    threading.setprofile(None)
    handle.disable()
    return seen


def test_a_ddp_gradient_passes_the_files_that_the_architecture_page_lists(ranks):
    page = (ROOT / "docs/architecture.md").read_text()
    section = page.partition("## A DDP gradient")[2].partition("\n## ")[0]
    passed = ranks(2).run(_files_of_a_gradient)[0]
    assert len(passed) <= 16, " ".join(sorted(passed))
    assert passed == set(re.findall(r"`([\w/]+\.py)`", section))


def _released_model():
    model = torch.load(ROOT / "tests/fixtures/enabled_model_0.2.0.pt", weights_only=False)
    (wrapper := DistributedDataParallel(model))(normal(4, 64)).sum().backward()
    assert msamp.decisions(wrapper)["module.1.weight"].gradient is None
    assert msamp.stats()["ddp"]["exact"] == {"excluded": 64 * 64 + 64, "below min_numel": 64}
    assert msamp.stats()["ddp"]["bytes_sent"] < 0.6 * msamp.stats()["ddp"]["bytes_if_exact"]


def test_a_model_that_0_2_0_pickled_keeps_its_switch(ranks):
    ranks(2).run(_released_model)


def test_a_handle_that_0_2_0_pickled_with_its_model_works():
    model = torch.load(ROOT / "tests/fixtures/model_with_handle_0.2.0.pt", weights_only=False)
    assert model.handle.state_dict()["draws"] == 0
    model.handle.disable()
    assert "_msamp_switch" not in vars(model)
