"""The number formats, the recipe that says how to use one, and the layout of a payload."""

import dataclasses
import enum
import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
"""What the kernels encode from and decode to."""


@dataclass(frozen=True)
class Format:
    """How codes stand for numbers. An integer format is a floating one with only subnormals."""

    name: str
    dtype: torch.dtype
    mantissa_bits: int
    bias: int
    max: float
    max_code: int
    """The code of `max`. In FP8 the next one is infinity, or NaN if there is no infinity."""
    code_bits: int = 8
    scale_dtype: torch.dtype = torch.float32
    block_size: int = 128
    """The default."""
    rotates: bool = False
    """Blocks are rotated before they are rounded: see `msamp._kernels.rotation`."""
    keeps_small: bool = False
    """A block of very unlike values gets codes with more range: see `msamp._kernels.blocks`."""
    loses: float = 1 / 28
    """About the largest error in a block, as a share of its largest value."""


FP8_FORMATS = {
    "e4m3": Format("e4m3", torch.float8_e4m3fn, mantissa_bits=3, bias=7, max=448.0, max_code=0x7E),
    "e5m2": Format(
        "e5m2",
        torch.float8_e5m2,
        mantissa_bits=2,
        bias=15,
        max=57344.0,
        max_code=0x7B,
        loses=1 / 14,
    ),
}
FORMATS = FP8_FORMATS | {
    "int8": Format(
        "int8",
        torch.int8,
        mantissa_bits=7,
        bias=-6,
        max=127.0,
        max_code=127,
        rotates=True,
        loses=1 / 60,
    ),
    "e2m1": Format(
        "e2m1",
        torch.uint8,
        mantissa_bits=1,
        bias=1,
        max=6.0,
        max_code=7,
        code_bits=4,
        scale_dtype=torch.bfloat16,
        block_size=32,
        loses=1 / 6,
    ),
    # It is neither floating nor linear: see `msamp._kernels.two_bits`.
    "int2": Format("int2", torch.uint8, 0, 0, max=255.0, max_code=3, code_bits=2, loses=0.4),
}
INT2 = FORMATS["int2"]
_ROTATED_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)
_ON_THE_WIRE = {
    name: dataclasses.replace(FORMATS[name], keeps_small=True) for name in ("e4m3", "int8")
}


class QType(enum.Enum):
    """How a `ScalingTensor` stores its values. The members are reached through `Dtypes`."""

    kfloat8_e4m3 = "e4m3"
    kfloat8_e5m2 = "e5m2"
    kfloat16 = "float16"
    kbfloat16 = "bfloat16"
    kfloat32 = "float32"
    kint8_rotated = "int8"
    kfloat4_e2m1 = "e2m1"

    def __repr__(self) -> str:
        return f"Dtypes.{self.name}"

    __str__ = __repr__


class Dtypes:
    """The storage types, under MS-AMP's names. Only `quantize` makes the last two."""

    kfloat8_e4m3 = QType.kfloat8_e4m3
    kfloat8_e5m2 = QType.kfloat8_e5m2
    kfloat16 = QType.kfloat16
    kbfloat16 = QType.kbfloat16
    kfloat32 = QType.kfloat32
    kint8_rotated = QType.kint8_rotated
    kfloat4_e2m1 = QType.kfloat4_e2m1

    @staticmethod
    def is_fp8_qtype(qtype: object) -> bool:
        """Return whether `qtype` is one of the FP8 types."""
        return isinstance(qtype, QType) and qtype.value in FP8_FORMATS

    @staticmethod
    def get_dtype_from_qtype(qtype: QType) -> torch.dtype:
        """Return the dtype of a tensor that stores `qtype`: uint8 for codes."""
        check_qtype(qtype)
        dtype: torch.dtype = torch.uint8 if qtype.value in FORMATS else getattr(torch, qtype.value)
        return dtype


def check_qtype(qtype: object) -> None:
    """Raise unless `qtype` is a member of `Dtypes`."""
    if not isinstance(qtype, QType):
        raise TypeError(f"qtype must be one of {list(QType)}, but got {qtype!r}")


def needs_blocks(qtype: QType) -> bool:
    """Return whether its codes mean nothing without their blocks' scales."""
    return qtype.value in FORMATS and qtype.value not in FP8_FORMATS


def refuse_block_format(name: str, qtype: QType, remedy: str) -> None:
    """Raise unless `qtype` is a member of `Dtypes` whose values can share one scale."""
    check_qtype(qtype)
    if needs_blocks(qtype):
        raise ValueError(f"{name} cannot take {qtype}, the format {qtype.value!r}: {remedy}")


def check_block_size(format: Format, block_size: int | None) -> None:
    """Raise unless `format` can have such blocks."""
    problem = f"format {format.name!r} expects block_size to be"
    if format.rotates and block_size not in _ROTATED_BLOCK_SIZES:
        raise ValueError(
            f"{problem} one that can be rotated, of {_ROTATED_BLOCK_SIZES}, but got {block_size}"
        )
    if format is INT2 and block_size != INT2.block_size:
        raise ValueError(f"{problem} {INT2.block_size}, but got {block_size}")
    if format.code_bits == 4 and (block_size is None or block_size % 2):
        raise ValueError(f"{problem} even, to fill whole bytes, but got {block_size}")


class _Default(enum.Enum):
    OF_THE_FORMAT = enum.auto()

    def __repr__(self) -> str:
        return "<the format's own>"


_OF_THE_FORMAT: Any = _Default.OF_THE_FORMAT


@dataclass(frozen=True)
class Recipe:
    """How values are rounded.

    Args:
        format: "e4m3"; "e5m2" (more range); "int8" (the same bytes, and a third of the error);
            "e2m1" (4.5 bits a value); or "int2" (2.25 bits, for gradients and differences).
        block_size: How many consecutive values share a scale: by default 128, or 32 for "e2m1".
            None, for the first two formats: one scale for the tensor.
        rounding: "nearest" (ties to even), or "stochastic". That draws nothing from torch.
        min_numel: A collective on fewer values than this travels exact.
        forward_format: For what the forward pass computes with: whole weights, and model-parallel
            activations with their gradients. None: `format`, but "int8" for those under 8 bits.
        error_feedback: Add what rounding took from a parameter's gradient to its next one, under
            DDP and FSDP2. None: only for Muon's parameters, and only in formats under 8 bits.
    """

    format: str = "e4m3"
    block_size: int | None = _OF_THE_FORMAT
    rounding: str = "nearest"
    min_numel: int = 2048
    forward_format: str | None = None
    error_feedback: bool | None = None

    def __post_init__(self) -> None:
        _check_choice("format", self.format, tuple(FORMATS))
        _check_choice(
            "forward_format", self.forward_format, (*(f for f in FORMATS if f != INT2.name), None)
        )
        if not isinstance(self.error_feedback, bool | None):
            raise TypeError(
                f"Recipe expects error_feedback to be a bool, but got {self.error_feedback!r}"
            )
        _check_choice("rounding", self.rounding, ("nearest", "stochastic"))
        if self.block_size is _OF_THE_FORMAT:
            object.__setattr__(self, "block_size", FORMATS[self.format].block_size)
        if self.block_size is not None:
            _check_count("block_size", self.block_size, least=1)
        check_block_size(FORMATS[self.format], self.block_size)
        _check_count("min_numel", self.min_numel, least=0)

    def for_forward(self) -> "Recipe":
        """Return the recipe of what the forward pass computes with.

        It rounds to nearest, so that recomputation and backward see the same values. If its format
        is another one, it has that format's own block size.
        """
        format = self.forward_format or (
            "int8" if FORMATS[self.format].code_bits < 8 else self.format
        )
        block_size = self.block_size if format == self.format else _OF_THE_FORMAT
        return dataclasses.replace(
            self, format=format, block_size=block_size, rounding="nearest", error_feedback=None
        )

    @property
    def _is_random(self) -> bool:
        return self.rounding == "stochastic" or self.format == INT2.name


def check_recipe(recipe: object) -> None:
    """Raise unless `recipe` is a `Recipe`."""
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be an msamp.Recipe, but got {recipe!r}")


def refuse_feedback(name: str, recipe: Recipe) -> None:
    """Raise if the recipe asks `name` for error feedback, which it has not."""
    if recipe.error_feedback:
        raise ValueError(f"{name} cannot take error_feedback=True, which is for DDP and FSDP2")


ALIGNMENT = 16
"""Codes and scales start on a multiple of this many bytes, which GPUs need for wide loads."""

Size: TypeAlias = Any
"""A number, or an array of them."""


def round_up(size: Size, multiple: Any = ALIGNMENT) -> Size:
    """Return the first multiple of `multiple` that is not below `size`."""
    return (size + (multiple - 1)) // multiple * multiple


@dataclass(frozen=True)
class Codec:
    """The size and layout of a *payload*: the codes of some values, then their blocks' scales.

    A payload holds whole blocks of its tensor, so a kernel may transform a block as one.
    """

    format: Format
    block_size: int | None
    """None: the tensor has one scale, of which each payload has a copy."""
    code_bits: int = 0
    scale_bytes: int = 0
    """Zero, here and above: the format's."""
    width: int = 0
    """If not zero, blocks start anew after this many values: a *row*. A payload has whole rows."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "code_bits", self.code_bits or self.format.code_bits)
        own = self.format.scale_dtype.itemsize
        object.__setattr__(self, "scale_bytes", self.scale_bytes or own)

    @classmethod
    def of(cls, recipe: Recipe, ranks: int) -> "Codec":
        """Return the codec of a collective among `ranks` ranks.

        The scratch must hold a block for each rank, so very long blocks are shortened.
        """
        longest = max((1 << 20) // ranks // 128 * 128, 2048)
        return cls.on_the_wire(recipe.format, recipe.block_size and min(recipe.block_size, longest))

    @classmethod
    def on_the_wire(cls, format: str, block_size: int | None) -> "Codec":
        """Return the codec of values that travel. Stored tensors have the plain `FORMATS`."""
        return cls((FORMATS | _ON_THE_WIRE if block_size else FORMATS)[format], block_size)

    def by_rows(self, width: int) -> "Codec":
        """Return a codec like this one whose blocks do not cross rows of that length, if any."""
        if not width or width % (self.block_size or width + 1) == 0:
            return self
        if self.format is INT2 or (self.code_bits < 8 and width % 2):  # Rows would share bytes.
            return Codec.on_the_wire("int8", FORMATS["int8"].block_size).by_rows(width)
        whole = Codec.on_the_wire(self.format.name, self.block_size or min(width, 2048))
        return dataclasses.replace(whole, width=width)

    @property
    def granule(self) -> int:
        """A tensor may be cut into payloads at multiples of this."""
        return self.width or math.lcm(self.block_size or 128, max(8 // self.code_bits, 1))

    @property
    def bytes_a_value(self) -> float:
        """The cost of a value in a long payload."""
        if self.width:
            return float(self.code_bits / 8 + self.scales_nbytes(self.width) / self.width)
        return self.code_bits / 8 + (self.scale_bytes / self.block_size if self.block_size else 0)

    def codes_nbytes(self, numel: Size) -> Size:
        whole = round_up(numel, self.block_size) if self.format is INT2 else numel
        return (whole * self.code_bits + 7) // 8

    def scales_before(self, first: Size) -> Size:
        """Return how many bytes of a tensor's scales precede that of the value at `first`."""
        if not self.block_size:
            return first * 0
        if not self.width:
            return first // self.block_size * self.scale_bytes
        in_earlier_rows = first // self.width * block_count(self.width, self.block_size)
        return (in_earlier_rows + first % self.width // self.block_size) * self.scale_bytes

    def scales_nbytes(self, numel: Size) -> Size:
        return self.scales_before(numel - 1) + self.scale_bytes

    def scales_at(self, numel: Size) -> Size:
        """Return where the scales start in the payload of `numel` values."""
        return round_up(self.codes_nbytes(numel))

    def nbytes(self, numel: Size) -> Size:
        """Return the size of the payload of `numel` values: a multiple of `ALIGNMENT`."""
        return self.scales_at(numel) + round_up(self.scales_nbytes(numel))


def code_bytes(numel: int, format: Format) -> int:
    """Return how many bytes the codes of `numel` values fill."""
    return int(Codec(format, format.block_size).codes_nbytes(numel))


def block_count(numel: int, block_size: int | None) -> int:
    """Return how many scales `numel` values have."""
    return 1 if block_size is None else math.ceil(numel / block_size)


def _check_choice(field: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"Recipe expects {field} to be one of {choices}, but got {value!r}")


def _check_count(field: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"Recipe expects {field} to be an integer, but got {value!r}")
    if value < least:
        raise ValueError(f"Recipe expects {field} to be at least {least}, but got {value}")
