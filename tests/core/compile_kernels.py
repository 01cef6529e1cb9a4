"""Compiles every Triton kernel ahead of time for one GPU, and prints what the compiler made.

It needs no GPU. It is a script because Triton cannot compile in a process that interprets.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from msamp._formats import FORMATS
from msamp._kernels import codec, gpu, moments
from msamp._kernels.gpu.launch import OPTIONS

POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.int16: "*i16", torch.uint8: "*u8"}
CPU = torch.device("cpu")
NUMEL = 4096


def compile_launch(kernel, arguments, capability):
    """Specialise as a launch does, for tensors that are aligned to 16 bytes."""
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, arguments[parameter.name]
        special = type(value) is int and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (special and value == 1):
            signature[name], constants[name] = "constexpr", value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[name] = (
            POINTERS[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
        )
        if is_tensor or (special and value % 16 == 0):
            attributes[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, GPUTarget("cuda", capability, 32), OPTIONS)


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    ptx = compiled.asm["ptx"]
    return {
        "spilled_bytes": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "wide_loads": len(re.findall(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)", ptx)),
        "inexact": sorted(
            set(re.findall(r"\b(?:fma\.\w+\.f32|div\.full\S*|\w+\.approx\S*|\S+\.ftz\S*)", ptx))
        ),
        "narrow_offsets": len(re.findall(r"tt\.addptr .*i32>? loc", compiled.asm["ttir"])),
    }


def cases():
    real, narrow = torch.empty(NUMEL), torch.empty(NUMEL, dtype=torch.bfloat16)
    e4m3, e5m2 = (codec.empty(NUMEL, format, 128, CPU) for format in FORMATS.values())
    one_scale = codec.empty(NUMEL, FORMATS["e4m3"], None, CPU)
    rows = e4m3._replace(codes=e4m3.codes.repeat(3, 1), scales=e4m3.scales.repeat(3, 1))
    factors = moments.Factors(0.0, 0.9, 0.1, 0.99, 0.01, 0.01, 1e-8, 0.99)

    def adam(parameter, first, second, factors):
        state = moments.zeros(NUMEL, first, CPU), moments.zeros(NUMEL, second, CPU)
        gpu.adam_step(parameter, parameter, *state, factors, 1)

    return {
        "encode": lambda: gpu.encode(real, None, e4m3, None, False),
        "encode e5m2, stochastic": lambda: gpu.encode(real.half(), None, e5m2, 1, False),
        "encode with one scale": lambda: gpu.encode(narrow, None, one_scale, None, True),
        "encode a difference": lambda: gpu.encode(real, narrow, e4m3, None, False),
        "decode": lambda: gpu.decode(e5m2, 1.0, real, False),
        "add a difference": lambda: gpu.decode(e4m3, 1.0, narrow, True),
        "decode and sum": lambda: gpu.decode(rows, 0.5, real, False),
        "recode": lambda: gpu.recode(rows, 0.5, e4m3, None),
        "adam": lambda: adam(narrow, torch.uint8, torch.float16, factors),
        "adam, wide state": lambda: adam(
            real, torch.float16, torch.float32, factors._replace(l2=0.1)
        ),
    }


def main(capability):
    compiled = []

    def launch(kernel, programs, device, **arguments):
        compiled.append(compile_launch(kernel, arguments, capability))

    gpu.codec.launch = gpu.adam.launch = launch
    report = {}
    for name, case in cases().items():
        case()
        (kernel,) = compiled  # One launch.
        report[name] = describe(kernel)
        compiled.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
