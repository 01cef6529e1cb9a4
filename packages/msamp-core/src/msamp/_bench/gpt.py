"""A small byte-level GPT and its text, for the demo and the benchmarks."""

import codecs
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from msamp._bench.usage import UsageError

VOCABULARY = 256
MOST_TEXT_BYTES = 256 << 20
_HEAD_WIDTH = 32
_HELD_OUT_SHARE = 10  # One part in this many.


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, _HEAD_WIDTH))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        output: Tensor = x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return output


class GPT(nn.Module):
    """Maps windows of `context + 1` bytes to the loss of predicting each from those before it."""

    def __init__(self, width: int, depth: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.tokens(windows[:, :-1]) + self.positions.weight
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def read_text(path: Path | None, context: int) -> bytes:
    """Return a file as UTF-8 with plain newlines, or by default the topics of Python's manual."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    try:
        with open(os.path.expanduser(path), "rb") as file:
            too_long = os.fstat(file.fileno()).st_size > MOST_TEXT_BYTES
            text = b"" if too_long else file.read(MOST_TEXT_BYTES + 1)
        if too_long or len(text) > MOST_TEXT_BYTES:
            raise UsageError(f"{path} is over the limit of {MOST_TEXT_BYTES >> 20} MiB")
        if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = text.decode("utf-16").encode()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    text = text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in text:
        raise UsageError(f"{path} has NUL bytes, so it is not plain text: save it as UTF-8")
    if len(text) < (least := _HELD_OUT_SHARE * (context + 1)):
        raise UsageError(f"{path} has {len(text)} bytes, but training needs at least {least}")
    return text


class Corpus:
    """A text as windows of bytes. Its last tenth is held out."""

    def __init__(self, text: bytes, context: int, device: torch.device) -> None:
        data = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
        cut = len(data) - len(data) // _HELD_OUT_SHARE
        self._training = data[:cut].unfold(0, context + 1, 1)
        self.held_out = data[cut:].unfold(0, context + 1, context)[:1024].long()

    def batch(self, size: int, generator: torch.Generator) -> Tensor:
        return self._training[
            torch.randint(len(self._training), (size,), generator=generator)
        ].long()
