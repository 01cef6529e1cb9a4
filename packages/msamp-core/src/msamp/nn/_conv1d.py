"""`FP8Linear` for Hugging Face's Conv1D. It is imported only for a model that has one."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from msamp.nn._linear import FP8Linear, Gemm, linear


@FP8Linear.register
class FP8Conv1D(Conv1D):
    """Not an `nn.Linear`: other libraries tell by the class that the weight is [in, out].

    Pickled models name this class, so it keeps its name and module.
    """

    gemm: Gemm

    def forward(self, x: Tensor) -> Tensor:
        return linear(self, x, self.weight.t())

    def __repr__(self) -> str:
        return f"FP8{super().__repr__()[:-1]}, gemm={self.gemm!r})"
