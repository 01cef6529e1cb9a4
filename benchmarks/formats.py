"""Compares the formats' error with their bytes, on a pretrained model's gradients.

    python benchmarks/formats.py --plot docs/formats.png

One process stands for all ranks: it rounds each one's gradients, and then their sum, as an
all-reduce does. It needs transformers, and matplotlib for the plot.
"""

import argparse

import torch
from convergence_tasks import distilgpt2
from torch import Tensor

from msamp import Recipe
from msamp._formats import Codec
from msamp._kernels import codec
from msamp.distributed.policy import Seeds

RANKS, SEEDS = 8, Seeds()
BLOCK_SIZES = {
    "e5m2": [128],
    "e4m3": [32, 128],
    "int8": [32, 128],
    "e2m1": [16, 32, 128],
    "int2": [128],
}
RECIPES = [Recipe(format, size) for format, sizes in BLOCK_SIZES.items() for size in sizes]


def rounded(values: Tensor, recipe: Recipe | None) -> Tensor:
    if recipe is None:
        return values.bfloat16().float()
    wire = Codec.of(recipe, RANKS)
    coded = codec.empty(len(values), wire.format, wire.block_size, values.device)
    codec.encode(values, coded, seed=SEEDS.next(recipe))
    return codec.decoded(coded, numel=len(values))


def errors_and_norms() -> dict[Recipe | None, tuple[float, float]]:
    """Return each recipe's error and norm, over the exact sum's norm. None stands for bfloat16."""
    task, order = distilgpt2(torch.device("cpu")), torch.Generator().manual_seed(0)
    model = task.model()
    weights = [p for name, p in model.named_parameters() if ".h." in name and p.dim() == 2]
    exact, sums = torch.zeros(()), dict.fromkeys([*RECIPES, None], 0.0)
    for _ in range(RANKS):
        loss = model(torch.cat([task.batch(order), task.batch(order)]))
        gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights)])
        exact = exact + gradient
        for recipe in sums:
            sums[recipe] += rounded(gradient, recipe)
    exact = exact.double()
    results = ((recipe, rounded(total, recipe).double()) for recipe, total in sums.items())
    size = float(exact.norm())
    return {r: (float((s - exact).norm()) / size, float(s.norm()) / size) for r, s in results}


def bits(recipe: Recipe | None) -> float:
    return 8 * Codec.of(recipe, RANKS).bytes_a_value if recipe else 16


def plot(found: dict[Recipe | None, float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name in [*BLOCK_SIZES, "bfloat16"]:
        points = {r: e for r, e in found.items() if (r.format if r else "bfloat16") == name}
        (line,) = axes.plot([bits(r) / 16 for r in points], [*points.values()], ".-")
        usual = Recipe(name) if name in BLOCK_SIZES else None
        place = bits(usual) / 16, found[usual]
        axes.plot(*place, "o", color=line.get_color(), markersize=9)
        axes.annotate(f"{name}, {place[1]:.1%}", place, (8, 6), textcoords="offset points")
    axes.set(yscale="log", xlim=(0.1, 1.25), ylim=(0.0015, 0.8), ylabel="error of an all-reduce")
    axes.set_xlabel("bytes against bfloat16 (large dots: the default block size)")
    axes.set_yticks([0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5])
    axes.yaxis.set_major_formatter("{x:.1%}")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    found = errors_and_norms()
    for recipe, (error, norm) in found.items():
        name = f"{recipe.format}, blocks of {recipe.block_size}" if recipe else "bfloat16"
        print(f"{name:22}{bits(recipe):6.2f} bits{error:8.2%} of error{norm:7.3f} of the norm")
    if args.plot:
        plot({recipe: error for recipe, (error, _) in found.items()}, args.plot)


if __name__ == "__main__":
    main()
