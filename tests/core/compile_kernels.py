"""Compiles every Triton kernel ahead of time for one GPU, and prints what the compiler made.

It needs no GPU. It is a script because Triton cannot compile in a process that interprets.
"""

import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from msamp._formats import FORMATS, Codec
from msamp._kernels import codec, gpu, moments, segments
from msamp._kernels.gpu.launch import OPTIONS
from msamp._kernels.segments import AMAX, BYTES, CODED, NONE, Operand, Stage

CPU = torch.device("cpu")
NUMEL = 4096


def compile_launch(kernel, arguments, capability):
    """Specialise with Triton's own binder, as a launch does."""
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    arguments = arguments | OPTIONS
    bound, specialization, options = bind(**arguments)
    options, signature, constants, attributes = kernel._pack_args(
        backend, arguments, bound, specialization, options
    )
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target, vars(options))


def describe(compiled, packed):
    """A load is wide if it takes 128 bits, or 16 packed codes."""
    wide = r"v4\.b32|v2\.b64" + r"|v2\.b32|b64" * packed
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    ptx, ttir = compiled.asm["ptx"], compiled.asm["ttir"]
    narrow = set(re.findall(r"tt\.addptr \S+ (\S+) .*i32>? loc", ttir))
    narrow -= set(re.findall(r"(\S+) = arith\.constant", ttir))  # Those cannot overflow.
    return {
        "spilled_bytes": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "wide_loads": len(re.findall(rf"ld\.global\S*\.(?:{wide})", ptx)),
        "inexact": sorted(
            set(re.findall(r"\b(?:fma\.\w+\.f32|div\.full\S*|\w+\.approx\S*|\S+\.ftz\S*)", ptx))
        ),
        "narrow_offsets": len(narrow),
    }


def cases():
    real, narrow = torch.empty(NUMEL), torch.empty(NUMEL, dtype=torch.bfloat16)
    e4m3, e5m2, int8, e2m1, int2 = (
        codec.empty(NUMEL, f, f.block_size, CPU) for f in FORMATS.values()
    )
    one_scale = codec.empty(NUMEL, FORMATS["e4m3"], None, CPU)
    rows = e4m3._replace(codes=e4m3.codes.repeat(3, 1), scales=e4m3.scales.repeat(3, 1))

    def adam(parameter, first, second, has_peak=False):
        kind = CPU, parameter.dtype, parameter.dtype, first, second, has_peak
        gpu.load_adam(np.full((291, 7), NUMEL), kind)([], torch.empty(291, 6, dtype=torch.int64))

    plain = Stage(Codec.on_the_wire("e4m3", 128))
    summing = plain._replace(rows=3, row_bytes=2 * NUMEL, shrink=0.25, divisor=0.75)

    def table(stage, *kinds, seed=None):
        source, target, other = (Operand(type=types) for types in np.array(kinds).T)
        rows = segments.table(np.full(len(kinds), NUMEL), source, target, other)
        gpu.load_table(rows, stage, CPU)(gpu.bind([None], CPU), e4m3.codes, seed)

    copy, one_scale_stage = (BYTES, BYTES, NONE), Stage(Codec(FORMATS["e5m2"], None))

    def with_blocks(coded):
        stage = Stage(Codec.on_the_wire(coded.format.name, coded.block_size))
        sums = summing._replace(codec=stage.codec, feedback=3.0)
        return {
            f"{name} {coded.format.name}": case
            for name, case in {
                "encode": lambda: gpu.encode(real, coded, None, False),
                "decode": lambda: gpu.decode(coded, 1.0, narrow),
                "pack": lambda: table(stage, (1, CODED, NONE), copy, seed=1),
                "sum": lambda: table(sums, (CODED, CODED, CODED)),
            }.items()
        }

    return {
        **with_blocks(int8),
        **with_blocks(e2m1),
        **with_blocks(int2),
        "encode": lambda: gpu.encode(real, e4m3, None, False),
        "encode e5m2, stochastic": lambda: gpu.encode(real.half(), e5m2, 1, False),
        "encode with one scale": lambda: gpu.encode(narrow, one_scale, None, True),
        "decode and sum": lambda: gpu.decode(rows, 0.5, real),
        "pack": lambda: table(plain, (1, CODED, NONE), copy),
        "pack rows": lambda: table(Stage(plain.codec.by_rows(2880)), (1, CODED, NONE), copy),
        "pack differences": lambda: table(plain._replace(differences=True), (0, CODED, 1), seed=1),
        "unpack differences": lambda: table(plain._replace(differences=True), (CODED, 2, NONE)),
        "sum": lambda: table(summing._replace(feedback=3.0), (CODED, CODED, CODED), (0, 0, NONE)),
        "find one scale": lambda: table(one_scale_stage, (0, AMAX, NONE)),
        "use one scale": lambda: table(one_scale_stage, (0, CODED, NONE), (CODED, CODED, NONE)),
        "adam": lambda: adam(narrow, torch.uint8, torch.float16),
        "adam, two bytes": lambda: adam(narrow, torch.uint8, torch.uint8),
        "adam, one byte": lambda: adam(narrow, moments.NIBBLES, moments.NIBBLES),
        "adam, wide state": lambda: adam(real, torch.float16, torch.float32, has_peak=True),
    }


def main(capability):
    compiled = []

    def launch(kernel, programs, device, **arguments):
        compiled.append(compile_launch(kernel, arguments, capability))

    gpu.codec.launch = gpu.segments.launch = gpu.adam.launch = launch
    report = {}
    for name, case in cases().items():
        case()
        (kernel,) = compiled  # One launch.
        report[name] = describe(kernel, packed=name == "decode e2m1")
        compiled.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
