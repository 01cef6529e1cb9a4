"""`msamp run`."""

import json
import re
import subprocess
import sys

import pytest
from commands import behind_a_link, script

from msamp._cli import main
from msamp._cli.run.compare import Side, exposed, verdict

SCRIPT, RUN = "tests/core/stock_script.py", ("-m", "msamp", "run")


def _printed(*words, ranks=2):
    printed = script(*words, ranks=ranks, with_logs=True)
    loss = json.loads(re.search(r'{"loss.*}', printed)[0])["loss"]
    return loss, "\n".join(re.findall(r"(?m)^msamp: (.*)", printed)), printed


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "trainer"])
def test_an_unchanged_script_sends_a_third_of_the_bytes(kind):
    # Enough steps for DDP's first broadcast to count for little.
    stock, ours = (behind_a_link("2", *run, SCRIPT, kind, 30)[0] for run in ((), RUN))
    assert ours["bytes"] < 0.34 * stock["bytes"]
    assert ours["loss"] == pytest.approx(stock["loss"], rel=0.1)


@pytest.mark.parametrize("kind", ["fsdp1", "compiled", "accelerate", "lightning"])
def test_the_summary_has_the_bytes_saved_and_what_stayed_exact(kind):
    _, said, _ = _printed(*RUN, "--exclude", "blocks.0", SCRIPT, kind, 3)
    assert 50 <= int(re.search(r"which saved .* \((\d+)%\)", said)[1]) <= 56
    assert "(excluded)" in said
    assert said.count("rank 0 sent") == 1


@pytest.mark.parametrize("kind", ["reference", "fsdp1 beside a copy", "fsdp2 beside a copy"])
def test_a_model_that_a_reference_may_score_keeps_exact_weights(kind):
    _, said, _ = _printed(*RUN, SCRIPT, kind, 2, 64)
    assert "which saved" in said
    assert "weights stayed exact" in said


HYBRID = """
import copy, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
torch.manual_seed(0)
model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)), torch.ones(64)
exact, kept = model(x).detach(), dist.get_rank() == 0 and copy.deepcopy(model)
assert torch.equal(fully_shard(model, mesh=mesh)(x), exact)
dist.barrier()
dist.destroy_process_group()
"""


def test_all_replicas_follow_one_rank_that_holds_a_copy(tmp_path):
    (tmp_path / "train.py").write_text(HYBRID)
    assert "weights stayed exact" in script(*RUN, tmp_path / "train.py", ranks=4, with_logs=True)


def test_the_weights_option_overrules_that():
    with pytest.raises(AssertionError, match=r"assert reference\("):
        _printed(*RUN, "--weights", SCRIPT, "reference", 2, 64)


OPENING = """
import pickle, torch, torch.distributed as dist
dist.init_process_group("gloo")
inner = torch.nn.Sequential(torch.nn.Linear(64, 64))
model = torch.nn.parallel.DistributedDataParallel(inner)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 64)).square().mean().backward()
        optimizer.step()
"""
ENDING = """
dist.all_gather(weights := [torch.empty(64, 64) for _ in "ab"], inner[0].weight.detach())
assert torch.equal(*weights)
dist.destroy_process_group()
"""


def _said_of(folder, body, *options):
    (folder / "train.py").write_text(OPENING + body + ENDING)
    return script(*RUN, *options, folder / "train.py", with_logs=True)


def test_a_script_saves_a_stock_model_and_trains_on_rounded(tmp_path):
    body = """
train(1)
for each in (inner, model, torch.nn.Sequential(inner)):
    assert b"msamp" not in pickle.dumps(each)
import copy, msamp
inner.recipe = msamp.Recipe()
assert copy.deepcopy(inner).recipe == vars(inner).pop("recipe")
if hasattr(torch.jit, "script") and dist.get_rank() == 0:
    assert torch.equal(torch.jit.script(inner)(x := torch.ones(64)), inner(x))
train(9)
"""
    assert "in place of 166.4 kB, which saved 121.6 kB" in _said_of(tmp_path, body)


def test_a_module_beside_the_script_comes_before_the_standard_librarys(tmp_path):
    (tmp_path / "statistics.py").write_text("print('my own')")
    assert "my own" in _said_of(tmp_path, "import statistics")


def test_a_later_hook_of_the_script_takes_over(tmp_path):
    body = """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
train(3)
model.register_comm_hook(None, fp16_compress_hook)
train(3)
assert torch.equal(inner[0].weight.grad, inner[0].weight.grad.half().float())
"""
    assert "took the place of msamp's" in _said_of(tmp_path, body)


def test_options_that_the_scripts_own_switch_would_drop_are_refused(tmp_path):
    with pytest.raises(AssertionError, match="switches msamp on itself, so --format"):
        _said_of(tmp_path, "import msamp; msamp.enable(model); train(1)", "--exclude", "0")


def test_compare_gives_up_under_join_also_in_an_exact_turn(tmp_path):
    body = """
train(9)
for _ in range(3):
    with model.join():
        train(6 + 2 * dist.get_rank())
"""
    said = _said_of(tmp_path, body, "--compare")
    assert "cannot take turns under DDP's join()" in said
    assert "in place of 515.8 kB" in said  # All but the two steps of the exact turn.


def test_audit_prints_the_table_and_the_format_counts():
    _, said, printed = _printed(*RUN, "--audit", "--format=E2M1", SCRIPT, "ddp", 3)
    assert int(re.search(r"\((\d+)%\)", said)[1]) > 80
    assert "sent by DDP's set-up or buffers" in printed


def test_it_says_when_nothing_was_compressed():
    assert _printed(*RUN, SCRIPT, "ddp", 2, ranks=1)[1].startswith("nothing was compressed")


def test_a_pattern_that_names_nothing_is_an_error():
    with pytest.raises(AssertionError, match="--exclude has 'blokcs', which names no module"):
        _printed(*RUN, "--exclude", "blokcs", SCRIPT, "ddp", 2)


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2", "accelerate"])
def test_compare_takes_turns_and_the_model_trains_on(kind):
    (stock, _, _), (loss, said, _) = (
        _printed(*run, SCRIPT, kind, 45, 64) for run in ((), (*RUN, "--compare"))
    )
    assert loss == pytest.approx(stock, rel=0.1)
    for side in ("exact", "e4m3"):
        assert (
            len(re.findall(rf"{side}: [\d.]+ ms a step \(.* to .*\), of which .* wait", said)) == 1
        )
    assert 2 < float(re.search(r"sampled error of one rounding: ([\d.]+)%", said)[1]) < 3


def test_compare_says_how_many_steps_it_needs():
    assert "needs 13 optimizer steps" in _printed(*RUN, "--compare", SCRIPT, "ddp", 9)[1]


def test_a_difference_inside_the_noise_is_none():
    steady, noisy = Side([1.0, 1.0, 1.01, 1.01]), Side([0.6, 0.8, 1.0, 1.2])
    assert "no difference" in verdict(steady, noisy)
    assert "no difference" in verdict(steady, Side([0.99] * 4))
    assert verdict(Side([2.01] * 4), steady) == "rounded steps are 2.00x as fast"
    assert "slower" in verdict(steady, Side([2.0] * 4))


def test_only_transfers_beside_which_nothing_runs_count_as_waiting():
    assert exposed([(0, 4, False), (2, 7, True), (5, 6, False), (6, 8, True), (9, 10, True)]) == 4


PROBE = """# é
import atexit, pickle, sys
class Own: pass
atexit.register(lambda: print(pickle.dumps(Own())))
print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path[0], sorted(vars()))
def fail(): raise {}
fail()
"""


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["probe.py", "--format", "x", "--", "-m", "--a"], "ValueError('no')"),
        (["-m", "probe", "--help"], "SystemExit(7)"),
        (["./probe.py"], "KeyboardInterrupt"),
        (["probe.py"], "("),
    ],
)
def test_a_script_cannot_tell_it_from_python(tmp_path, words, error):
    (tmp_path / "probe.py").write_text(PROBE.format(error), encoding="utf-8-sig", newline="\r\n")
    plain, ours = (
        subprocess.run([sys.executable, *run, *words], cwd=tmp_path, capture_output=True, text=True)
        for run in ((), RUN)
    )
    logged = re.sub(r"(?m)^msamp: .*\n", "", ours.stderr)
    assert (ours.returncode, ours.stdout, logged) == (plain.returncode, plain.stdout, plain.stderr)
    assert plain.returncode


@pytest.mark.parametrize(
    ("words", "message"), [([], "expected a script"), (["absent.py"], "cannot open 'absent.py'")]
)
def test_a_missing_script_is_named(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words])
    assert message in capsys.readouterr().err
