"""Seeded random runs of every kernel, to compare back ends and devices by."""

import functools
import random

import numpy as np
import torch
from checks import normal

from msamp._formats import FLOAT_DTYPES, FORMATS, FP8_FORMATS, Codec, round_up
from msamp._kernels import adam, backends, codec, moments, segments
from msamp._kernels.coded import Coded
from msamp._kernels.segments import AMAX, AMAXES, CODED, Operand, Stage


def encoded(values, format=FORMATS["e4m3"], block_size=128, **options):
    coded = codec.empty(len(values), format, block_size, values.device)
    codec.encode(values, coded, **options)
    return coded


def adam_step(parameter, gradient, first, second, factors, step, most=None):
    dtypes = (each.dtype for each in (parameter, gradient, first.codes, second.codes))
    batch = adam.Batch((parameter.device, *dtypes, most is not None))
    batch.prepare(slots := [(parameter, gradient, first, second, most)])
    batch.step(slots, torch.tensor([step]), torch.tensor([factors], dtype=torch.float64))


def stacked(rows):
    return rows[0]._replace(
        codes=torch.stack([row.codes for row in rows]),
        scales=torch.stack([row.scales for row in rows]),
    )


def transcode(stage, source, target, other=None, seed=None, numel=None, **flags):
    """Run one segment through the kernel for tables. An operand is real values, or `Coded`."""
    tensors, device = [None, None], source[0].device
    numel = numel or (source.codes if isinstance(source, Coded) else source).shape[-1]

    def operand(of):
        tensors.append(of)
        return Operand(len(tensors) - 1, 0, FLOAT_DTYPES.index(of.dtype))

    def payloads(coded):
        rows = torch.zeros(stage.rows, stage.codec.nbytes(numel), dtype=torch.uint8, device=device)
        scales_at = stage.codec.scales_at(numel)
        scales = rows[:, scales_at:].view(coded.scales.dtype)[:, : coded.scales.shape[-1]]
        tensors.append(rows)
        return (
            Operand(len(tensors) - 1, 0, CODED, scales_at),
            rows[:, : coded.codes.shape[-1]],
            scales,
        )

    if isinstance(source, Coded):
        reading, codes, scales = payloads(source)
        codes.copy_(source.codes), scales.copy_(source.scales)
        row_bytes = stage.codec.nbytes(numel)
    else:
        reading, row_bytes = operand(source), numel * source.element_size()
    writing, *written = payloads(target) if isinstance(target, Coded) else [operand(target)]
    third = Operand()
    if other is not None and other.dtype == torch.uint8:
        tensors.append(other)
        third = Operand(len(tensors) - 1, 0, CODED, round_up(numel))
    elif other is not None:
        third = operand(other)
    stage = stage._replace(row_bytes=row_bytes)
    tensors[AMAXES] = torch.zeros(1, dtype=torch.int32, device=device)
    kernels = backends.backend(device)
    bound = kernels.bind(tensors, device)
    one_scale = stage.codec.block_size is None and written and reading.type != CODED
    for to in [Operand(type=AMAX), writing] if one_scale else [writing]:
        table = segments.table(np.array([numel]), reading, to, third, 77, 0, **flags)
        kernels.load_table(table, stage, device)(bound, tensors[AMAXES].view(torch.uint8), seed)
    for result, rows in zip(target if written else (), written, strict=False):
        result.copy_(rows[0])
    return target


def _through(payload, stage, source, target, seed):
    """Encode into a payload, and decode that to `target`."""
    kernels, numel = backends.backend(source.device), len(source)
    bound = kernels.bind([None, None, source, target], source.device)
    coded = Operand(0, 0, CODED, stage.codec.scales_at(numel))
    real = [Operand(2 + i, 0, FLOAT_DTYPES.index(t.dtype)) for i, t in enumerate((source, target))]
    for ends in ((real[0], coded), (coded, real[1])):
        table = segments.table(np.array([numel]), *ends, noise=77)
        kernels.load_table(table, stage, source.device)(bound, payload, seed)
    return target


def recoded(rows, weight=1.0, seed=None):
    stage = Stage(Codec(rows.format, rows.block_size), len(rows.codes), weight=weight)
    numel = rows.codes.shape[1] * 8 // rows.format.code_bits
    target = codec.empty(numel, rows.format, rows.block_size, rows.codes.device)
    return transcode(stage, rows, target, seed=seed, numel=numel)


def awkward(rng, numel, dtype, device):
    """An unaligned view of values at any magnitude, sometimes with zeros and overflows."""
    offset = rng.randrange(4)
    values = normal(numel + offset, seed=rng.randrange(1000))
    values *= 2.0 ** normal(numel + offset, seed=rng.randrange(1000)).mul(rng.choice([0, 6]))
    values *= 2.0 ** rng.choice([0, 0, 0, -20, 14, -130, 120])
    for special in rng.choice([[], [], [0.0, -0.0], [torch.inf, -torch.inf], [torch.nan]]):
        values[rng.randrange(len(values))] = special
    for _ in range(rng.choice([0, 0, 4])):
        start = rng.randrange(len(values))
        values[start : start + rng.choice([1, 17, 32, 300])] = 0
    return values.to(device, dtype)[offset:]


def run_every_kernel(case, device="cpu"):
    rng = random.Random(case)
    numel = rng.choice([1, 7, 31, 129, 1000, 2305, 4099])

    def values():
        return awkward(rng, numel, rng.choice(FLOAT_DTYPES), device)

    format = list(FORMATS.values())[case % len(FORMATS)]
    is_fp8 = format.name in FP8_FORMATS
    block_size = rng.choice(
        {
            "int8": [32, 64, 128, 128, 128, 256, 1024],
            "int2": [128],
            "e2m1": [2 if numel < 200 else 16, 32, 32, 32, 100, 128, 3000],
        }.get(format.name, [None, 1 if numel < 200 else 24, 32, 100, 128, 128, 2000, 3000])
    )
    if case // len(FORMATS) % 3 != 2:
        format = Codec.on_the_wire(format.name, block_size).format
    run = functools.partial(transcode, numel=numel, float16=rng.random() < 0.3)
    seed = rng.choice([None, None, 5, 2**32 - 9])
    count = rng.randint(1, 4)
    rows = stacked([encoded(values(), format, block_size, seed=seed) for _ in range(count)])
    codec.decode(rows, out := values(), weight=rng.choice([1.0, 1 / 3]))

    def fresh():
        return codec.empty(numel, format, block_size, device)

    one = Stage(Codec(format, block_size))
    summing = one._replace(
        rows=count, **rng.choice([{}, {"weight": 1 / 3, "shrink": 0.25, "divisor": 0.75}])
    )
    dtype = rng.choice(FLOAT_DTYPES)
    nbytes = round_up(numel) + 4 * -(-numel // (block_size or 128))
    lost, again = torch.zeros(nbytes, dtype=torch.uint8, device=device), values()
    terms = torch.stack([awkward(rng, numel, dtype, device) for _ in range(count)])
    summed = run(summing, rows, fresh(), seed=seed)
    by_table = [
        *run(summing, rows, fresh(), lost, seed, feeds=True)[:2],
        *run(one._replace(feedback=0.5), again, fresh(), lost, seed)[:2],
        *run(one, again, fresh(), lost, seed, feeds=True)[:2],
        *run(one._replace(differences=True), values(), fresh(), values(), seed)[:2],
        *run(one, values(), fresh(), seed=seed, power_of_two=is_fp8 and rng.random() < 0.5)[:2],
        run(summing._replace(differences=rng.random() < 0.5), rows, values()),
        run(summing, terms, values()),
        lost,
    ]
    by_rows = Stage(one.codec.by_rows(rng.choice([6, 96, 208, 2880][numel > 200 :])))
    payload = torch.zeros(by_rows.codec.nbytes(numel), dtype=torch.uint8, device=device)
    by_table.append(_through(payload, by_rows, values(), values(), seed))
    unaligned = summed.codes.new_empty(len(summed.codes) + 1)[1:]
    kept = Coded(unaligned, summed.scales.clone(), FORMATS[format.name], block_size)
    codec.encode(values(), kept, seed=seed, keep_scales=is_fp8)

    parameter = values()
    state = [
        moments.zeros(numel, rng.choice(dtypes), device)
        for dtypes in (moments.FIRST_DTYPES, moments.SECOND_DTYPES)
    ]
    factors = moments.Factors(rng.choice([0.0, 0.1]), 0.9, 0.1, 0.999, 0.001, 0.01, 1e-8, 0.9999)
    most = rng.choice([None, None, torch.zeros(numel, dtype=torch.bfloat16, device=device)])
    for _ in range(3):
        adam_step(parameter, values(), *state, factors, rng.getrandbits(24), most)
    stored = [tensor for tensor in (*state[0], *state[1], most) if tensor is not None]
    return [
        tensor.cpu()
        for tensor in (*rows[:2], *summed[:2], out, kept.codes, *by_table, parameter, *stored)
    ]
