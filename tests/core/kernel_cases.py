"""Seeded random runs of every kernel, to compare back ends and devices by."""

import random

import torch
from checks import normal

from msamp._formats import FLOAT_DTYPES, FORMATS
from msamp._kernels import adam, codec, moments


def encoded(values, format=FORMATS["e4m3"], block_size=128, **options):
    coded = codec.empty(len(values), format, block_size, values.device)
    codec.encode(values, coded, **options)
    return coded


def stacked(rows):
    return rows[0]._replace(
        codes=torch.stack([row.codes for row in rows]),
        scales=torch.stack([row.scales for row in rows]),
    )


def awkward(rng, numel, dtype, device):
    """An unaligned view of values at any magnitude, sometimes with zeros and overflows."""
    offset = rng.randrange(4)
    values = normal(numel + offset, seed=rng.randrange(1000))
    values *= 2.0 ** normal(numel + offset, seed=rng.randrange(1000)).mul(rng.choice([0, 6]))
    values *= 2.0 ** rng.choice([0, 0, 0, -20, 14, -130, 120])
    for special in rng.choice([[], [], [0.0, -0.0], [torch.inf, -torch.inf], [torch.nan]]):
        values[rng.randrange(len(values))] = special
    return values.to(device, dtype)[offset:]


def run_every_kernel(case, device="cpu"):
    rng = random.Random(case)
    numel = rng.choice([1, 7, 31, 129, 1000, 2305, 4099])

    def values():
        return awkward(rng, numel, rng.choice(FLOAT_DTYPES), device)

    format = rng.choice(list(FORMATS.values()))
    block_size = rng.choice([None, 1 if numel < 200 else 24, 32, 100, 128, 128, 2000, 3000])
    seed = rng.choice([None, None, 5, 2**32 - 9])
    rows = stacked(
        [
            encoded(values(), format, block_size, seed=seed, minus=rng.choice([None, values()]))
            for _ in range(rng.randint(1, 4))
        ]
    )
    weight = rng.choice([1.0, 1 / 3])
    summed = codec.empty(numel, format, block_size, device)
    codec.recode(rows, summed, weight=weight, seed=seed)
    codec.decode(rows, out := values(), weight=weight, add=rng.random() < 0.5)
    kept = summed._replace(codes=summed.codes.new_empty(numel + 1)[1:])
    codec.encode(values(), kept, seed=seed, keep_scales=True)

    parameter = values()
    state = [
        moments.zeros(numel, rng.choice(dtypes), device)
        for dtypes in (moments.FIRST_DTYPES, moments.SECOND_DTYPES)
    ]
    factors = moments.Factors(rng.choice([0.0, 0.1]), 0.9, 0.1, 0.999, 0.001, 0.01, 1e-8, 0.9999)
    for _ in range(3):
        adam.step(parameter, values(), *state, factors, rng.getrandbits(32))
    stored = [tensor for moment in state for tensor in moment if tensor is not None]
    return [
        tensor.cpu() for tensor in (*rows[:2], *summed[:2], out, kept.codes, parameter, *stored)
    ]
