"""Tokens that are made once, from text or a format that cannot be mapped, and then mapped from disk."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from plaintrain.caching import cached, digest, stamp
from plaintrain.corpus import is_tokens
from plaintrain.legacy import SAME_READERS
from plaintrain.messages import UserError, progress
from plaintrain.vocabularies import Vocabulary, char_tokenizer


@dataclasses.dataclass
class TokenCache:
    folder: Path  # --cache-dir
    documents: Callable  # (files, skip limit) -> each document's (where, pieces of text)
    skip_limit: float

    def tokenize(self, files: Sequence[Path], vocabulary: Vocabulary) -> np.ndarray:
        """The documents' tokens, with an end-of-text between each two."""

        def texts() -> Iterator[tuple[str, str]]:
            for number, (where, pieces) in enumerate(self.documents(files, self.skip_limit)):
                if number:
                    yield where, vocabulary.end
                for text in whole_words(pieces):
                    yield where, text

        def encoded() -> Iterator[list[int]]:
            stream = texts()
            size = sum(file.stat().st_size for file in files)
            with progress(None, "tokenizing", total=size, unit="B", unit_scale=True) as bar:
                while some := list(itertools.islice(stream, 64)):  # enough for the library's threads
                    yield from vocabulary.encode(some)
                    bar.update(sum(len(text) for _, text in some))

        name = digest([file.resolve() for file in files], vocabulary.tokenizer.to_str(), vocabulary.end)
        dtype = "<u2" if vocabulary.size <= 2**16 else "<u4"
        return self.tokens(name, files, dtype, encoded())

    def convert(self, path: Path, kind: str, records: Iterable) -> np.ndarray:
        """The `records` of a token file of this kind, end to end."""
        return self.tokens(digest(path.resolve(), kind), [path], "<u4", records)

    def characters(self, files: Sequence[Path]) -> Vocabulary:
        """A token for each character that these files have."""
        if not files or any(map(is_tokens, files)):
            raise UserError("--tokenizer char takes its characters from text; give text as --data")

        def build(path: Path) -> dict:
            seen: set[str] = set()
            for _, pieces in self.documents(files, self.skip_limit):
                for piece in pieces:
                    seen.update(piece)
            path.write_text(char_tokenizer(sorted(seen)).to_str(), encoding="utf-8")
            return {}

        path = self.folder / "tokens" / f"{digest([file.resolve() for file in files])}.chars"
        with self.entry(path, files, build):
            return Vocabulary(Tokenizer.from_file(str(path)))

    def tokens(self, name: str, files: Sequence[Path], dtype: str, pieces: Iterable) -> np.ndarray:
        """What `pieces` makes of these files. It is run only if the cache lacks them."""

        def build(path: Path) -> dict:
            with open(path, "wb") as out:
                out.writelines(np.asarray(piece, dtype).tobytes() for piece in pieces)
            return {"dtype": dtype}

        path = self.folder / "tokens" / f"{name}.bin"
        with self.entry(path, files, build) as notes:
            if not notes["bytes"]:  # an empty file cannot be mapped
                return np.empty(0, dtype)
            return np.memmap(path, notes["dtype"], "r")

    def entry(self, path: Path, files: Sequence[Path], build: Callable[[Path], dict]) -> AbstractContextManager[dict]:
        """It is made again when one of the files changes, or when a fork edits `documents`."""
        try:
            reader = digest(inspect.getsource(self.documents))
        except (OSError, TypeError):  # a program has put something there that has no source file
            reader = ""
        reader = SAME_READERS.get(reader, reader)
        return cached(
            path,
            digest([stamp(file) for file in files]),
            build=lambda partial: build(partial) | {"reader": reader},
            is_stale=lambda notes: notes.get("reader", reader) != reader,
        )


def whole_words(pieces: Iterator[str]) -> Iterator[str]:
    """Cut a stream again, before a space or line break, where a new token would start anyway."""
    rest = ""
    for piece in pieces:
        cut = re.search(r"(?<=\S) \S", piece) or re.search(r"(?<=\S)\n", piece)
        if rest and (cut or len(rest) > 1 << 22):  # text with no break must be cut somewhere
            at = cut.start() if cut else 0
            yield rest + piece[:at]
            rest = piece[at:]
        else:
            rest += piece
    yield rest
