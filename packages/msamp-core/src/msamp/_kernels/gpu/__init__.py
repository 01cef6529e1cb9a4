"""The `triton` back end: each kernel is one launch and one pass over memory.

FP8 is made with integer arithmetic, which needs no FP8 hardware and which Triton's interpreter
gets right. Divisions round to nearest and no multiply is fused with an add, as on the CPU.
"""

from msamp._kernels.gpu.adam import load_adam
from msamp._kernels.gpu.codec import decode, encode, try_a_launch
from msamp._kernels.gpu.segments import bind, load_table

__all__ = ["bind", "decode", "encode", "load_adam", "load_table", "try_a_launch"]
