"""What can be shown about the GPU path without a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import clusters
import gpu_check
import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, normal
from commands import ROOT, python, script
from workloads import all_six, ddp_gradients, hot_paths

import msamp
from msamp._kernels import backends
from msamp._wire.planning.topology import Topology
from msamp._wire.running.channel import for_collectives, open_channel
from msamp.ddp import FP8HookState, fp8_compress_hook


@pytest.mark.parametrize(
    "capability", [90, *(pytest.param(older, marks=pytest.mark.soak) for older in (80, 89))]
)
def test_every_kernel_compiles_with_wide_loads_and_no_spills(capability):
    pytest.importorskip("triton")
    compiler = Path(__file__).parents[1] / "compile_kernels.py"
    env = os.environ | {"TRITON_INTERPRET": "0"}
    report = json.loads(
        subprocess.check_output([sys.executable, compiler, str(capability)], env=env, timeout=280)
    )
    assert len(report) == 27
    for name, kernel in report.items():
        assert kernel["wide_loads"] > 0 or name == "decode int2", name  # It loads 4 bytes.
        assert kernel["spilled_bytes"] == 0, name
        assert kernel["narrow_offsets"] == 0, name
        # A fused multiply-add, or a fast division, would round differently from the CPU.
        assert kernel["inexact"] == [], name


def _through_triton():
    def results():
        return [*all_six(normal(4100, seed=dist.get_rank())).values(), *ddp_gradients()]

    expected = results()
    gpu = backends.load("triton")
    with (
        mock.patch.dict(os.environ, MSAMP_KERNELS="triton"),
        mock.patch.object(gpu, "load_table", wraps=gpu.load_table) as load_table,
    ):
        for got, right in zip(results(), expected, strict=True):
            assert_same_bits(got, right)
    assert load_table.called


def test_collectives_and_ddp_run_on_the_triton_kernels(ranks, use_backend):
    ranks(2)  # Started before this process selects the back end, which they would inherit.
    use_backend("triton")
    ranks(2).run(_through_triton)


def test_if_triton_cannot_launch_the_torch_back_end_takes_over_and_says_so_once(monkeypatch):
    pytest.importorskip("triton")
    failing = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
    monkeypatch.setattr(backends.load("triton"), "try_a_launch", failing)
    backends._has_triton.cache_clear()
    with pytest.warns(UserWarning, match="torch kernels .* C compiler") as said:
        names = [backends.backend_name(torch.device("cuda", 0)) for _ in range(2)]
    backends._has_triton.cache_clear()
    assert (names, len(said)) == (["torch"] * 2, 1)


@pytest.mark.parametrize("nodes", [(0, 0, 0, 0), (0, 0, 1, 1)], ids=["4", "2x2"])
def test_the_hot_paths_never_read_a_value_back(nodes):
    """Meta tensors raise when their values are asked for."""
    x, stub = torch.empty(4 * 5001, device="meta"), clusters.Stub()
    with pytest.raises(RuntimeError):
        bool(x[0])
    with clusters.fake_group(4):
        parts = {"tuning": for_collectives(), "topology": Topology.of(nodes, 1)}
        open_channel(dist.group.WORLD, x.device, transport=stub, **parts)
        msamp.sample_stats(1)
        try:
            assert all(result.is_meta for result in hot_paths(x))
        finally:
            msamp.sample_stats(None)
            msamp.reset_stats()
        bucket = SimpleNamespace(index=lambda: 0, buffer=lambda: x, parameters=lambda: [x])
        state = FP8HookState(error_feedback=True)
        for _ in range(2):
            assert fp8_compress_hook(state, bucket).wait() is x
    assert stub.transfers
    weight = torch.nn.Parameter(x)
    weight.grad = torch.empty_like(x)
    msamp.optim.LBAdamW([weight]).step()


def test_each_test_of_the_gpu_check_is_in_one_of_its_parts():
    parts = [part for stage in gpu_check.STAGES.values() for parts in stage for part in parts]
    chosen = [part.words[-1] for part in parts if "-k" in part.words]
    tests = re.findall(r"def (test_\w+)", (ROOT / "tests/core/wire/test_gpu.py").read_text())
    assert [sum(words in test for words in chosen) for test in tests] == [1] * len(tests)
    paths = [word for part in parts for word in part.words if word.endswith(".py")]
    assert all((ROOT / path).exists() for path in paths)
    assert sum(max(part.seconds for part in parts) for parts in gpu_check.STAGES["first"]) < 180


def test_the_gpu_check_goes_on_after_a_failure_and_writes_as_it_goes(tmp_path):
    def part(name, code, seconds=60, **options):
        return gpu_check.Part(name, seconds, ("-c", code), **options)

    stages = [
        [[part("bad", "1 / 0"), part("slow", "import time; print('so far'); time.sleep(99)", 2)]],
        [[part("absent", "", needs="no_such_package")]],
        [[part("last", f"print(open({str(tmp_path / 'summary.txt')!r}).read())")]],
    ]
    assert not gpu_check.run_stages(stages, tmp_path)
    seen = dict(re.findall(r"(\w+): (\w+)", (tmp_path / "last.log").read_text()))
    assert seen == {"bad": "FAILED", "slow": "STOPPED", "absent": "skipped"}
    assert (tmp_path / "slow.log").read_text() == "so far\n"
    assert gpu_check.run_stages(stages[1:], tmp_path)


@pytest.mark.parametrize(("name", "lines"), [("gpu_kernels", 27), ("gpu_training", 4)])
def test_the_gpu_checks_benchmarks_run_on_the_cpu(name, lines):
    assert len(script(f"benchmarks/{name}.py", ranks=1).splitlines()) == lines


@pytest.mark.soak
def test_its_benchmark_of_the_host_starts_its_own_ranks(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert len(python("benchmarks/gpu_host.py").splitlines()) == 7
