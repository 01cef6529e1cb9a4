"""Running the project's scripts as users do."""

import ctypes
import functools
import json
import math
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from multiprocessing import connection
from pathlib import Path
from subprocess import PIPE

import pytest
from devices import ON_GPU, take_a_gpu
from ranks import forking, keep_light
from torch.distributed import TCPStore

ROOT = Path(__file__).parents[1]
SLOW_LINK = ROOT / "benchmarks/slow-link"
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
STAND_IN = """
cd /proc/sys/net/ipv4 && echo 0 > tcp_sack && echo 300 > tcp_reordering
echo $$; sleep 300; exit
"""
"""Holds a rank's place in its private network. The link loses nothing, but packets from two cores
overtake each other, and what TCP then sent again would be counted."""


def python(*words, ranks=None):
    """Return what Python prints, or what `ranks` of them do under torchrun."""
    launcher = (*TORCHRUN, f"--nproc-per-node={ranks}") if ranks else ()
    command = sys.executable, *launcher, *words
    with subprocess.Popen(command, cwd=ROOT, stdout=PIPE, stderr=PIPE, text=True) as process:
        try:
            printed, logged = process.communicate(timeout=250)
        finally:
            process.terminate()  # A launcher that is killed would leave its ranks behind.
    assert process.returncode == 0, logged
    return _finite(printed)


def script(*words, ranks=2, with_logs=False):
    """Like `python`, on forked ranks, which saves the seconds that each would spend on imports."""
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    joins = [functools.partial(_as_under_torchrun, r, ranks, store.port) for r in range(ranks)]
    printed, logged = _run_forked(joins, words)
    return printed + logged * with_logs


def behind_a_link(layout, *words):
    """Run Python on nodes whose link counts bytes. Return the JSON objects that it prints."""
    if not _has_links():
        pytest.skip("slow-link needs root, iproute2 and network namespaces")
    ranks, found = sum(math.prod(map(int, each.split("x"))) for each in layout.split("+")), []
    with subprocess.Popen([SLOW_LINK, "none", layout, "sh", "-c", STAND_IN], stdout=PIPE) as link:
        try:
            pids = [int(link.stdout.readline()) for _ in range(ranks)]
            printed, _ = _run_forked([functools.partial(_in_place_of, p) for p in pids], words)
        finally:
            link.terminate()
    for line in printed.splitlines():
        while line.startswith('{"'):  # Two ranks may print before either ends its line.
            value, end = json.JSONDecoder().raw_decode(line)
            found.append(value)
            line = line[end:]
    return found


def _as_under_torchrun(rank, ranks, port):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    numbers |= {
        "GROUP_RANK": 0,
        "OMP_NUM_THREADS": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    numbers |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RUN_ID": "test"}
    os.environ.update({name: str(value) for name, value in numbers.items()})
    if ON_GPU:
        take_a_gpu(rank, ranks)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _in_place_of(pid):
    """Take the network and the variables of a rank that slow-link started."""
    with open(f"/proc/{pid}/ns/net") as network:
        assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0  # os.setns needs Python 3.12.
    variables = Path(f"/proc/{pid}/environ").read_text().split("\0")[:-1]
    os.environ.update(variable.split("=", 1) for variable in variables)


def _run_forked(joins, words):
    """Return what the ranks print and log. Each first calls one of `joins`."""
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as log:
        shared = out.name, log.name, *map(str, words)
        started = [forking().Process(target=_as_rank, args=(join, *shared)) for join in joins]
        try:
            for process in started:
                process.start()
            waiting = {process.sentinel: process for process in started}
            while waiting and (ended := connection.wait(waiting, 250)):
                (process := waiting.pop(ended[0])).join()
                assert process.exitcode == 0, log.read()
            assert not waiting, "timed out"
        finally:
            for process in started:
                process.kill()
        return _finite(out.read()), log.read()


def _as_rank(join, out, log, first, *rest):
    join()
    keep_light()
    for descriptor, path in ((1, out), (2, log)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    if first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__")
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[:0] = [str(ROOT / first), *rest], [str((ROOT / first).parent)]
        runpy.run_path(sys.argv[0], run_name="__main__")


def _finite(printed):
    assert not re.search(r"\b(nan|inf|infinity)\b", printed, re.IGNORECASE), printed
    return printed


@functools.cache
def _has_links():
    probe = [SLOW_LINK, "none", "1", "true"]
    return bool(shutil.which("ip")) and not subprocess.run(probe, capture_output=True).returncode


def assert_learns_with_fewer_bytes(printed, kinds):
    """For the examples that end with `small_model.report`."""
    first, _, last = map(float, re.findall(r"step \d+: loss ([\d.]+)", printed))
    assert last < first / 10
    found = re.findall(r"(\w+): ([\d.]+) MB instead of ([\d.]+) MB", printed)
    assert {kind for kind, _, _ in found} == set(kinds)
    assert sum(float(each[1]) for each in found) < 0.3 * sum(float(each[2]) for each in found)
