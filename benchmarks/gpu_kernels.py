"""Times the kernels on a GPU, beside a device-to-device copy.

    python benchmarks/gpu_kernels.py

The target is 80% of the copy's bandwidth. Without a GPU it runs on the CPU, on a small size.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

from msamp._formats import FORMATS, Codec
from msamp._kernels import adam, backends, codec, moments, segments
from msamp._kernels.segments import CODED, FIRST_TENSOR, SCRATCH, Operand, Stage

SEGMENTS, NODES = 512, 8


Case = tuple[str, Callable[[], object], float]
"""A name, a launch, and the bytes that it must read and write for each value."""


def codec_cases(layout: Codec, numel: int, device: torch.device) -> Iterator[Case]:
    kernels, coded = backends.backend(device), layout.bytes_a_value
    real = torch.randn(numel, device=device)
    narrow = real.bfloat16()
    codes = codec.empty(numel, layout.format, layout.block_size, device)
    yield "encode fp32", lambda: codec.encode(real, codes), 4 + coded
    yield "decode fp32", lambda: codec.decode(codes, real), coded + 4

    length, index = numel // SEGMENTS, np.arange(SEGMENTS)
    size = layout.nbytes(length)
    scratch = torch.zeros((SEGMENTS + SEGMENTS // NODES) * size, dtype=torch.uint8, device=device)
    bound = kernels.bind([*[None] * FIRST_TENSOR, real, narrow], device)

    def payloads(places: np.ndarray) -> Operand:
        return Operand(SCRATCH, places * size, CODED, places * size + layout.scales_at(length))

    def launch(source: Operand, target: Operand, **options: object) -> Callable[[], object]:
        table = segments.table(np.full(len(source.at), length), source, target)
        kernel = kernels.load_table(table, Stage(layout, **options), device)
        return lambda: kernel(bound, scratch, None)

    fp32 = Operand(FIRST_TENSOR, 4 * length * index, 0)
    bf16 = Operand(FIRST_TENSOR + 1, 2 * length * index, 1)
    row = index[: SEGMENTS // NODES]
    rows = {"rows": NODES, "row_bytes": len(row) * size}
    yield "table: encode fp32", launch(fp32, payloads(index)), 4 + coded
    yield "table: encode bf16", launch(bf16, payloads(index)), 2 + coded
    yield "table: widen bf16", launch(bf16, fp32), 2 + 4
    yield "table: sum", launch(payloads(row), payloads(SEGMENTS + row), **rows), coded * 9 / 8
    yield "table: decode bf16", launch(payloads(index), bf16), coded + 2
    yield "table: add a difference", launch(payloads(index), bf16, differences=True), coded + 4


def cases(formats: list[str], numel: int, device: torch.device) -> Iterator[Case]:
    for name in formats:
        layout = Codec.on_the_wire(name, FORMATS[name].block_size)
        yield from ((f"{name} {case}", *rest) for case, *rest in codec_cases(layout, numel, device))
    weight, gradient = torch.randn(2, numel, dtype=torch.bfloat16, device=device)
    state = [moments.zeros(numel, dtype, device) for dtype in (torch.uint8, torch.float16)]
    batch = adam.Batch((device, weight.dtype, weight.dtype, torch.uint8, torch.float16, False))
    batch.prepare(slots := [(weight, gradient, *state, None)])
    by = torch.ones(1), torch.tensor([moments.Factors(0, 0.9, 0.1, 0.999, 1e-3, 1e-3, 1e-8, 1)])
    yield "adam", lambda: batch.step(slots, *by), 2 + 2 * (2 + 1 + 2 + 8 / 128)


def milliseconds(launch: Callable[[], object], device: torch.device) -> float:
    """The median of batches of launches, which hide the host's time."""
    times = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(20):
            launch()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - start) / 20 * 1e3)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["e4m3", "int8", "e2m1"])
    formats = parser.parse_args().formats
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    numel = 128 << 20 if on_gpu else 1 << 18  # Well beyond a GPU's L2 cache.
    source, target = torch.randn(2, numel, device=device)
    copy = milliseconds(lambda: target.copy_(source), device) / 8
    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    print(f"{name}, {backends.describe(device)}: a copy moves {numel / copy / 1e6:.0f} GB/s")
    print(f"{'':31}{'ms':>8}{'of a copy':>12}")
    for name, launch, nbytes in cases(formats, numel, device):
        taken = milliseconds(launch, device)
        print(f"{name:31}{taken:8.3f}{nbytes * copy / taken:12.0%}", flush=True)


if __name__ == "__main__":
    main()
