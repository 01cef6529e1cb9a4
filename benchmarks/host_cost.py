"""Prints what a call costs the host on the GPU's schedule, against the number of ranks.

    python benchmarks/host_cost.py

It runs as one rank of nodes of 8, with kernels and transport stubbed, so it needs no GPU. On one,
each launch and each collective adds its own cost to the Python time.
"""

import statistics
import time

import clusters


def milliseconds(call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    print(
        f"{'':22}{'ranks':>6}{'launches':>10}{'collectives':>13}{'ms':>7}{'ms with a new plan':>20}"
    )
    for ranks in (16, 64, 512):
        with clusters.fake_group(ranks):
            for name, call in clusters.training_calls().items():
                planning = []
                for _ in range(7):
                    stub = clusters.stub_out()
                    planning.append(milliseconds(call))
                launches, transfers = stub.count(call)
                usual = statistics.median(milliseconds(call) for _ in range(201))
                print(
                    f"{name:22}{ranks:6}{launches:10}{transfers.total():13}{usual:7.2f}"
                    f"{statistics.median(planning):20.1f}"
                )


if __name__ == "__main__":
    main()
