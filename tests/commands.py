"""Running the project's scripts as users do."""

import functools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

ROOT = Path(__file__).parents[1]
SLOW_LINK = ROOT / "benchmarks/slow-link"
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


def python(*words, ranks=None, with_logs=False):
    """Return what Python prints, or what `ranks` of them do under torchrun."""
    launcher = (*TORCHRUN, f"--nproc-per-node={ranks}") if ranks else ()
    printed, logged = _run(sys.executable, *launcher, *words)
    return printed + logged if with_logs else printed


def behind_a_link(layout, *words):
    """Run Python on nodes whose link counts bytes. Return the JSON objects that it prints."""
    if not _has_links():
        pytest.skip("slow-link needs root, iproute2 and network namespaces")
    printed, found = _run(SLOW_LINK, "none", layout, sys.executable, *words)[0], []
    for line in printed.splitlines():
        while line.startswith("{"):  # Two ranks may print before either ends its line.
            value, end = json.JSONDecoder().raw_decode(line)
            found.append(value)
            line = line[end:]
    return found


def _run(*command):
    with subprocess.Popen(command, cwd=ROOT, stdout=PIPE, stderr=PIPE, text=True) as process:
        try:
            printed, logged = process.communicate(timeout=250)
        finally:
            process.terminate()  # A launcher that is killed would leave its ranks behind.
    assert process.returncode == 0, logged
    assert not re.search(r"\b(nan|inf|infinity)\b", printed, re.IGNORECASE), printed
    return printed, logged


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
