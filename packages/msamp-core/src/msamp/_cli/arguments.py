"""Reading what users type."""

import argparse
import re

from msamp._formats import FORMATS, Recipe

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        type=lambda text: text.strip().lower(),
        choices=FORMATS,
        default=Recipe().format,
        help="default: %(default)s",
    )


def positive(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, but got {text!r}")
    return int(text)


def sizes(text: str) -> list[int]:
    """Read a list like "4096,64Ki,16Mi". K and M mean the same as Ki and Mi."""
    matches = [
        re.fullmatch(r"([1-9]\d*)(?:([kmg])i?)?", word)
        for word in text.lower().replace(",", " ").split()
    ]
    if not matches or not all(matches):
        raise argparse.ArgumentTypeError(
            f"expected numbers of values like 4096,64Ki,16Mi, but got {text!r}"
        )
    return [int(match[1]) * _UNITS[match[2] or ""] for match in matches if match]


def size_text(numel: int) -> str:
    """Write a number of values as `sizes` reads it."""
    unit = next(unit for unit in "mk " if numel % _UNITS[unit.strip()] == 0).strip()
    return f"{numel // _UNITS[unit]}{unit.upper()}i" if unit else str(numel)
