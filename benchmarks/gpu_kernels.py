"""Times each Triton kernel beside a device-to-device copy and `torch.compile` of the reference.

    python benchmarks/gpu_kernels.py

The targets are 80% of the copy's bandwidth, and to be ahead of the compiled reference. With several
GPUs it goes on to `msamp bench` on all of them.
"""

import subprocess
import sys
from collections.abc import Iterator

import torch
from triton.testing import do_bench

from msamp._formats import FORMATS
from msamp._kernels import codec, gpu, moments, reference

NUMEL = 64 << 20  # Well beyond the L2 cache.
RANKS = 8
CODED = 1 + 4 / 128  # Bytes a value.


def cases(numel: int, device: torch.device) -> Iterator[tuple[str, str, tuple, float]]:
    """Yield a name, the kernel, its arguments, and the bytes that it must read and write."""
    real = torch.randn(numel, device=device)
    narrow, gradient = real.bfloat16(), real.bfloat16()
    coded = codec.empty(numel, FORMATS["e4m3"], 128, device)
    codec.encode(real, coded)
    rows = coded._replace(codes=coded.codes.view(RANKS, -1), scales=coded.scales.view(RANKS, -1))
    total = codec.empty(numel // RANKS, coded.format, 128, device)
    state = [moments.zeros(numel, dtype, device) for dtype in (torch.uint8, torch.float16)]
    factors = moments.Factors(0.0, 0.9, 0.1, 0.999, 0.001, 1e-3, 1e-8, 0.9999)
    yield "encode fp32", "encode", (real, None, coded, None, False), numel * (4 + CODED)
    yield "encode bf16", "encode", (narrow, None, coded, None, False), numel * (2 + CODED)
    yield "decode fp32", "decode", (coded, 1.0, real, False), numel * (CODED + 4)
    yield "decode-sum-encode", "recode", (rows, 1.0, total, None), numel * CODED * (1 + 1 / RANKS)
    yield "add a difference", "decode", (coded, 1.0, narrow, True), numel * (CODED + 2 + 2)
    adam_bytes = numel * (2 + 2 * (2 + 1 + CODED * 2))
    yield "adam", "adam_step", (narrow, gradient, *state, factors, 1), adam_bytes


def milliseconds(function, arguments: tuple) -> float:
    return do_bench(lambda: function(*arguments), return_mode="median")


def main() -> None:
    device = torch.device("cuda", 0)
    source = torch.randn(NUMEL, device=device)
    copy_bandwidth = 8 * NUMEL / milliseconds(torch.empty_like(source).copy_, (source,))
    print(f"{torch.cuda.get_device_name(device)}: a copy moves {copy_bandwidth / 1e6:.0f} GB/s")
    print(f"{'':20}{'ms':>8}{'of a copy':>12}{'against torch.compile':>24}")
    for name, kernel, arguments, nbytes in cases(NUMEL, device):
        ours = milliseconds(getattr(gpu, kernel), arguments)
        compiled = milliseconds(torch.compile(getattr(reference, kernel), dynamic=False), arguments)
        share, speedup = nbytes / ours / copy_bandwidth, compiled / ours
        verdict = "" if share >= 0.8 and speedup > 1 else "  below target"
        print(f"{name:20}{ours:8.3f}{share:12.0%}{speedup:23.2f}x{verdict}", flush=True)
    if torch.cuda.device_count() > 1:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        subprocess.run([*launcher, "--nproc-per-node=gpu", "-m", "msamp", "bench"], check=True)


if __name__ == "__main__":
    main()
