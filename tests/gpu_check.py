"""Runs the checks that need a GPU, the most important first. `make gpu-check` calls it.

    python tests/gpu_check.py [--results FOLDER] [STAGE ...]

A stage goes on after a failure. Each part's output is written as it comes, and so is a line for
it in summary.txt, so a run that is cut short loses nothing.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
RUNNING = set()


class Part(NamedTuple):
    name: str
    seconds: int
    """It is stopped after so many."""
    words: tuple[str, ...]
    """Python's arguments."""
    needs: str = "torch"
    on_gpus: bool = False
    """Whether to put the ranks of ordinary tests on GPUs."""


def tests(name, seconds, *words, **options):
    pytest = "-m", "pytest", "-v", "--tb=short", "-rs", "-p", "no:cacheprovider"
    return Part(name, seconds, (*pytest, *words), **options)


def gpu_tests(name, seconds):
    return tests(name, seconds, "tests/core/wire/test_gpu.py", "-m", "gpu", "-k", f"test_{name}")


def framework(name, package, *files):
    return tests(name, 420, *files, needs=package, on_gpus=True)


def benchmark(name, seconds, script, *options):
    return Part(name, seconds, (f"benchmarks/{script}.py", *options))


# The parts in one list run side by side. A timing runs alone, once its kernels are compiled.
STAGES = {
    "first": [
        [
            gpu_tests("first_kernels", 130),
            gpu_tests("first_ddp", 130),
            gpu_tests("first_fsdp2", 130),
            benchmark("compile", 130, "gpu_kernels", "--formats", "e4m3"),
        ],
        [benchmark("first_bandwidth", 40, "gpu_kernels", "--formats", "e4m3")],
    ],
    "engine": [[gpu_tests(name, 420) for name in ("kernels", "collectives", "training")]],
    "speed": [
        [benchmark("bandwidth", 180, "gpu_kernels")],
        [benchmark("host", 120, "gpu_host")],
        [benchmark("steps", 180, "gpu_training")],
    ],
    "frameworks": [
        [
            framework("fsdp", "torch", "tests/core/fsdp/test_fsdp.py"),
            framework(
                "deepspeed", "deepspeed", "tests/deepspeed_adapter/test_deepspeed_training.py"
            ),
            framework("megatron", "megatron", "tests/megatron_adapter/test_megatron_training.py"),
        ]
    ],
}


def run(part, folder):
    """Return whether it has not failed."""
    start, log = time.monotonic(), folder / f"{part.name}.log"
    verdict = f"skipped: {part.needs} is not installed"
    if importlib.util.find_spec(part.needs):
        paths = [*map(str, ROOT.glob("packages/*/src")), os.environ.get("PYTHONPATH", "")]
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
        variables |= {"TEST_DEVICE": "cuda"} if part.on_gpus else {}
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *part.words],
                cwd=ROOT,
                env=os.environ | variables,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        RUNNING.add(process)
        try:
            verdict = "FAILED" if process.wait(part.seconds) else "passed"
        except subprocess.TimeoutExpired:
            stop(process)
            verdict = "STOPPED"
        RUNNING.remove(process)
    line = f"{part.name}: {verdict}, after {time.monotonic() - start:.0f} s"
    print(line, flush=True)
    with (folder / "summary.txt").open("a") as summary:
        print(line, file=summary)
    return verdict not in ("FAILED", "STOPPED")


def stop(process):
    """Its ranks too."""
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_stages(stages, folder):
    folder.mkdir(parents=True, exist_ok=True)
    passed = []
    with ThreadPoolExecutor(8) as pool:
        try:
            for parts in (parts for stage in stages for parts in stage):
                passed += pool.map(lambda part: run(part, folder), parts)
        finally:
            for process in list(RUNNING):
                stop(process)
    return all(passed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}")
    parser.add_argument("--results", type=Path, default=ROOT / "gpu-check")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"the stages are {', '.join(STAGES)}, and not {', '.join(unknown)}")
    import torch

    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU, and a torch that was built for it")
    print(f"Writing to {args.results}", flush=True)
    sys.exit(not run_stages([STAGES[name] for name in args.stages or STAGES], args.results))


if __name__ == "__main__":
    main()
