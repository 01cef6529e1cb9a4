import os

import pytest
import torch
from ranks import PRELOADED

try:
    from msamp._kernels import native

    INSTRUCTION_SETS = native.INSTRUCTION_SETS
except ImportError:
    # `make gpu-check` runs from a checkout that need not be built. Other tests fail without it.
    INSTRUCTION_SETS = []

PRELOADED += [
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2",
    "peft",
    "lightning",
]
BACKENDS = [*INSTRUCTION_SETS, "torch", "triton"]

# Triton reads this when it is imported. With a GPU, the tests marked `gpu` run it for real.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def use_backend(monkeypatch):
    """Select a back end, or an instruction set of the native one."""

    def use(name):
        if name == "triton":
            pytest.importorskip("triton")
            if os.environ.get("TRITON_INTERPRET") != "1":
                pytest.skip("needs Triton's interpreter")
        monkeypatch.setenv("MSAMP_KERNELS", "native" if name in INSTRUCTION_SETS else name)
        if name in INSTRUCTION_SETS:
            monkeypatch.setattr(native, "instruction_set", name)

    return use


@pytest.fixture(params=BACKENDS)
def backend(request, use_backend):
    use_backend(request.param)
    return request.param
