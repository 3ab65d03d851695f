"""A text, as windows of UTF-8 bytes."""

import codecs
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class TextError(Exception):
    """The text cannot be used. The message says what to do about it."""


def python_documentation() -> str:
    # Topics repeat each other's paragraphs, which would put training text into the validation set.
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(path: str, encoding: str | None = None) -> str:
    """The same text, whichever system saved the file. An encoding is never guessed."""
    try:
        raw = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise TextError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = encoding or next((name for mark, name in MARKS.items() if raw.startswith(mark)), "utf-8")
    remedy = "If it is text, name its encoding, such as --data.encoding latin-1, cp1252 or utf-16-le."
    try:
        text = raw.decode(encoding)
    except LookupError:
        raise TextError(f"{encoding!r} is not an encoding. Common ones are latin-1, cp1252 and utf-16-le.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise TextError(f"{path} is not {encoding}: line {line} has byte {raw[error.start]:#04x}. {remedy}") from None
    if "\0" in text:
        raise TextError(f"{path} is not {encoding} text: it has NUL characters. {remedy}")
    return unicodedata.normalize("NFC", text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def windows(tokens: Tensor, size: int, most: int) -> Tensor:
    """Evenly spaced rows of `size` tokens, as a view. `most` keeps a large file cheap to shuffle and validate on."""
    return tokens.unfold(0, size, (len(tokens) - size) // most + 1)


def collate(rows: list[Tensor]) -> Tensor:
    return torch.stack(rows).long()


class Text(pl.LightningDataModule):
    """Trains on the first nine tenths of a text and validates on the rest.

    Args:
        path: Any text file. By default, Python's own documentation.
        encoding: The file's encoding. By default, the one that its byte-order mark names, or else UTF-8.
        context: Bytes that the model sees at once.
        batch_size: Rows in each replica's batch.
    """

    def __init__(
        self, path: str | None = None, encoding: str | None = None, context: int = 64, batch_size: int = 32
    ) -> None:
        super().__init__()
        text = python_documentation() if path is None else read_text(path, encoding)
        if not text.strip():
            raise TextError(f"{path} is empty.")
        encoded, needed = bytearray(text.encode()), 10 * (context + 1)
        if len(encoded) < needed:
            raise TextError(
                f"{path or 'The text'} is too short: it has {len(encoded)} bytes, and a context of {context} needs "
                f"{needed}. Use a longer text or a smaller --model.context."
            )
        tokens, held_out = torch.frombuffer(encoded, dtype=torch.uint8), len(encoded) // 10
        self.training_rows = windows(tokens[:-held_out], context + 1, most=1_000_000)
        self.validation_rows = windows(tokens[-held_out:], context + 1, most=256)
        self.batch_size = batch_size
        self.opening = text.lstrip()[:12]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training_rows, self.batch_size, shuffle=True, collate_fn=collate)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation_rows, self.batch_size, collate_fn=collate)
