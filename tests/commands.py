"""Running the project's scripts as users do."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SLOW_LINK = ROOT / "benchmarks/slow-link"
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


def python(*words, ranks=None, with_logs=False):
    """Return what Python prints, or what `ranks` of them do under torchrun."""
    launcher = (*TORCHRUN, f"--nproc-per-node={ranks}") if ranks else ()
    done = _run(sys.executable, *launcher, *words)
    return done.stdout + done.stderr if with_logs else done.stdout


def behind_a_link(layout, *words):
    """Run Python on nodes whose link counts bytes. Return the JSON objects that it prints."""
    if not _has_links():
        pytest.skip("slow-link needs root, iproute2 and network namespaces")
    printed, found = _run(SLOW_LINK, "none", layout, sys.executable, *words).stdout, []
    for line in printed.splitlines():
        while line.startswith("{"):  # Two ranks may print before either ends its line.
            value, end = json.JSONDecoder().raw_decode(line)
            found.append(value)
            line = line[end:]
    return found


def _run(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr
    return done


@functools.cache
def _has_links():
    probe = [SLOW_LINK, "none", "1", "true"]
    return bool(shutil.which("ip")) and not subprocess.run(probe, capture_output=True).returncode
