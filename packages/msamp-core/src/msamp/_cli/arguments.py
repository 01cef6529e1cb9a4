"""Reading what users type."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import torch

from msamp._bench import launch
from msamp._bench.usage import UsageError
from msamp._formats import FORMATS, Recipe

MOST_VALUES = 16 << 30
_BYTES_A_BENCHED_VALUE = 24

_NUMBER = r"(\d{1,3}(?:,\d{3})+|\d[\d_]{0,30}(?:\.\d{1,30})?|\.\d{1,30})(e[+-]?\d{1,2})?"
_BINARY = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}
_WORDS = {"b": "g", "bn": "g", "thousand": "k", "million": "m", "billion": "g", "trillion": "t"}
_COUNTS = (
    _DECIMAL
    | {word: _DECIMAL[prefix] for word, prefix in _WORDS.items()}
    | {f"{prefix}i": factor for prefix, factor in _BINARY.items() if prefix}
)

Mistake = argparse.ArgumentTypeError


class Joined(argparse.Action):
    """Reads an option's words as one text, so that `--link 100 Gbit/s` needs no quotes."""

    def __init__(self, read: Callable[[str], object], **options: Any) -> None:
        super().__init__(nargs="+", **options)
        self._read = read

    def __call__(self, parser: Any, args: Any, words: Any, option: str | None = None) -> None:
        try:
            setattr(args, self.dest, self._read(" ".join(words)))
        except Mistake as error:
            raise argparse.ArgumentError(self, str(error)) from error


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        type=lambda text: text.strip().lower(),
        choices=FORMATS,
        default=Recipe().format,
        help="default: %(default)s",
    )


def add_sizes(parser: argparse.ArgumentParser, default: str) -> None:
    help = f"numbers of values to try; default: {default}"
    parser.add_argument("--sizes", type=sizes, default=default, help=help)


def add_repeats(parser: argparse.ArgumentParser, default: int) -> None:
    options: dict[str, Any] = {"metavar": "N", "default": default, "help": f"default: {default}"}
    parser.add_argument("--repeats", type=count(10**6), **options)


def count(most: int, least: int = 1) -> Callable[[str], int]:
    """Return a reader of whole numbers like 8192, 8,192, 8Ki, 350M, 7b and 7e9."""

    def read(text: str) -> int:
        number, unit = _split(text)
        factor = _COUNTS.get(unit.lower())
        if number is None or factor is None or (number * factor) % 1:
            raise Mistake(f"expected a whole number like 8192, 350M, 7B or 7e9, but got {text!r}")
        if not least <= number * factor <= most:
            raise Mistake(f"expected a number from {least:,} to {most:,}, but got {text!r}")
        return int(number * factor)

    return read


def sizes(text: str) -> list[int]:
    """Read a list like "4096,64Ki,16Mi". K and M mean the same as Ki and Mi."""
    if re.search(r"(?<![\w.])\d{1,3},\d{3}(?![\w.])", text):
        raise Mistake(
            f"{text!r} could be one number or a list: leave out the comma, or put a space after it"
        )
    found = []
    for word in re.sub(r"(?<=\d) +(?=[a-z])", "", text.lower()).replace(",", " ").split() or [""]:
        number, unit = _split(word)
        factor = _BINARY.get(unit.removesuffix("i") if len(unit) == 2 else unit)
        if not number or factor is None or (number * factor) % 1:
            raise Mistake(f"expected numbers of values like 4096,64Ki,16Mi, but got {text!r}")
        if number * factor > MOST_VALUES:
            raise Mistake(f"{word!r} is over the limit of {MOST_VALUES >> 30}Gi values")
        found.append(int(number * factor))
    return found


def check_memory(numels: Sequence[int], device: torch.device) -> None:
    """Raise if a benchmark of the largest size cannot fit. The system would end it unasked."""
    if device.type == "cuda":
        available = torch.cuda.get_device_properties(device).total_memory
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // launch.local_ranks()
    if (needed := max(numels) * _BYTES_A_BENCHED_VALUE) > available:
        raise UsageError(
            f"--sizes {size_text(max(numels))} needs about {needed / 1e9:.0f} GB, but a rank has "
            f"{available / 1e9:.0f} GB"
        )


def size_text(numel: int) -> str:
    """Write a number of values as `sizes` reads it."""
    unit = next(unit for unit in ("m", "k", "") if numel % _BINARY[unit] == 0)
    return f"{numel // _BINARY[unit]}{unit.upper()}i" if unit else str(numel)


def rate(text: str) -> float:
    """Read a link's speed, like 100gbit, 100 Gbit/s, 100Gbps or 12.5 GB/s, as bits a second."""
    number, unit = _split(text)
    prefix, rest = re.fullmatch(r"(?s)([kmgtKMGT]?)(.*)", unit.replace(" ", "")).groups()  # type: ignore[union-attr]
    if re.fullmatch(r"(?i:bits?(/s(ec)?|ps)?)|b(/s|ps|E|e)", rest):
        bits = 1
    elif re.fullmatch(r"(?i:bytes?(/s(ec)?|ps)?)|B(/s|ps)", rest):
        bits = 8
    elif number is not None and rest.lower() in ("", "b", "bps", "b/s"):
        raise Mistake(f"{text!r} could be bits or bytes: write it like 100Gbit/s or 12.5GB/s")
    else:
        bits = 0
    if number is None or not bits:
        raise Mistake(f"expected a speed like 100Gbit/s or 12.5GB/s, but got {text!r}")
    speed = float(number * _DECIMAL[prefix.lower()] * bits)
    if not 1e3 <= speed <= 1e15:
        raise Mistake(f"expected a speed from 1 kbit/s to 1,000 Tbit/s, but got {text!r}")
    return speed


def flops(text: str) -> float:
    """Read a GPU's speed, like 400TFLOPS, 400T or 4e14, as operations a second."""
    number, unit = _split(text)
    factor = _DECIMAL.get(re.sub(r"flop(s|/s|s/s)?$", "", unit.lower().replace(" ", "")))
    if number is None or factor is None or not 10**6 <= number * factor <= 10**20:
        raise Mistake(f"expected a speed with its unit, like 400TFLOPS, but got {text!r}")
    return float(number * factor)


def memory(text: str) -> int:
    """Read a GPU's memory, like 80GB or 80 GiB. Its makers mean GiB by both."""
    number, unit = _split(text)
    if not number or unit.lower() not in ("g", "gb", "gib") or number > 10**6:
        raise Mistake(f"expected a size with its unit, like 80GB, but got {text!r}")
    return int(number * _BINARY["g"])


def percentage(text: str) -> Fraction:
    """Read a percentage, like 0.5% or 25 %, as a share."""
    number, unit = _split(text.strip().removesuffix("%"))
    if not number or unit or number > 100:
        raise Mistake(f"expected a percentage above 0 and up to 100, like 0.5%, but got {text!r}")
    return number / 100


def _split(text: str) -> tuple[Fraction | None, str]:
    """Return the number that a text starts with, if it does, and the rest."""
    found = re.fullmatch(rf"(?is){_NUMBER}\s*([a-z].*)?", text.strip())
    if found is None:
        return None, ""
    return Fraction(re.sub("[,_]", "", found[1]) + (found[2] or "")), found[3] or ""
