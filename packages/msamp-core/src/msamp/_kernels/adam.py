"""The Adam step's one interface. It checks the operands, which the back ends then trust."""

import torch
from torch import Tensor

from msamp._formats import block_count
from msamp._kernels.backends import backend
from msamp._kernels.codec import check_values
from msamp._kernels.moments import BLOCK_SIZE, FIRST_DTYPES, SECOND_DTYPES, Factors, Moment


def step(
    parameter: Tensor, gradient: Tensor, exp_avg: Moment, exp_avg_sq: Moment, by: Factors, seed: int
) -> None:
    """Update a flat parameter and its moments in place, in one pass.

    Low-bit moments and a 16-bit parameter are rounded stochastically, block b from a hash of
    `seed + b`.
    """
    check_values(parameter, parameter)
    check_values(gradient, parameter)
    check_moment("exp_avg", exp_avg, FIRST_DTYPES, parameter)
    check_moment("exp_avg_sq", exp_avg_sq, SECOND_DTYPES, parameter)
    if abs(by.l2) <= 2.0**-150:  # Zero in float32, so the back ends must agree to skip it.
        by = by._replace(l2=0.0)
    if parameter.numel():
        backend(parameter.device).adam_step(parameter, gradient, exp_avg, exp_avg_sq, by, seed)


def check_moment(name: str, moment: Moment, dtypes: tuple[torch.dtype, ...], like: Tensor) -> None:
    """Raise unless `moment` is stored as one of `dtypes`, with the size and device of `like`."""
    codes, scales = moment
    if codes.dtype not in dtypes:
        raise TypeError(f"expected {name} to be stored as one of {dtypes}, but got {codes.dtype}")
    if (scales is None) != (codes.dtype == torch.float32):
        raise ValueError(
            f"expected {name} as float32 without scales or low-bit with them, but got "
            f"{codes.dtype} {'without' if scales is None else 'with'} scales"
        )
    for part, tensor, dtype, length in (
        ("codes", codes, codes.dtype, like.numel()),
        ("scales", scales, torch.float32, block_count(like.numel(), BLOCK_SIZE)),
    ):
        if tensor is not None and not (
            (tensor.dtype, tensor.shape, tensor.device) == (dtype, (length,), like.device)
            and tensor.is_contiguous()
        ):
            raise ValueError(
                f"expected the {part} of {name} as {length} contiguous {dtype} on {like.device}, "
                f"but got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            )
