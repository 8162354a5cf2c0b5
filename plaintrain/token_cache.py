"""Tokens that are made once, from text or a format that cannot be mapped, and then mapped from disk."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from plaintrain.caching import cached, digest, stamp
from plaintrain.corpus import JSON_ENDINGS, holds_rows, is_tokens, sources_of
from plaintrain.legacy import SAME_READERS
from plaintrain.messages import UserError, progress, warn
from plaintrain.mixtures import take
from plaintrain.reading import read_text, settings
from plaintrain.vocabularies import Vocabulary, char_tokenizer, train_bpe

LONGEST_PIECE = 1 << 20  # characters; while it works, the library holds some 100 bytes for each
MOST_FOR_BPE = 1 << 30  # characters that merges are learnt from, since every distinct word is held in memory


class Text(NamedTuple):
    where: str
    text: str
    before: list[int]  # the tokens that lead up to it, if it opens a document


@dataclasses.dataclass
class TokenCache:
    folder: Path  # --cache-dir
    documents: Callable  # (files, skip limit) -> each document's (where, pieces of text)
    skip_limit: float

    def tokenize(self, files: Sequence[Path], vocabulary: Vocabulary) -> np.ndarray:
        """The documents' tokens, with an end-of-text between each two."""
        strategy = getattr(files, "strategy", "all")
        between = vocabulary.suffix + vocabulary.separator + vocabulary.prefix

        def texts() -> Iterator[Text]:
            before = vocabulary.prefix
            for _, (where, pieces) in take(lambda: self.documents(files, self.skip_limit), strategy):
                for text in whole_words(short_pieces(pieces)):
                    yield Text(where, text, before)
                    before = []
                before = between

        def encoded() -> Iterator[list[int]]:
            with progress(None, "tokenizing", total=size_of(files), unit="B", unit_scale=True) as bar:
                for some in batches_of(texts()):
                    parts = vocabulary.encode_parts([(text.where, text.text) for text in some])
                    for text, tokens in zip(some, parts, strict=True):
                        yield text.before + tokens
                    bar.update(sum(len(text.text) for text in some))
            yield vocabulary.suffix

        frame = vocabulary.prefix + vocabulary.suffix
        part = None if strategy == "all" else strategy
        name = name_for(files, vocabulary.tokenizer.to_str(), vocabulary.end, frame=frame, part=part)
        dtype = "<u2" if vocabulary.size <= 2**16 else "<u4"
        return self.tokens(name, files, dtype, encoded())

    def convert(self, path: Path, kind: str, records: Iterable) -> np.ndarray:
        """The `records` of a token file of this kind, end to end."""
        return self.tokens(digest(path.resolve(), kind), [path], "<u4", records)

    def characters(self, files: Sequence[Path]) -> Vocabulary:
        """A token for each character that these files have."""

        def learn() -> Tokenizer:
            seen: set[str] = set()
            for _, pieces in self.documents(files, self.skip_limit):
                for piece in pieces:
                    seen.update(piece)
            return char_tokenizer(sorted(seen))

        return self.learnt(f"{name_for(files)}.chars", files, learn, "--tokenizer char takes its characters")

    def bpe(self, files: Sequence[Path], size: int) -> Vocabulary:
        sources = sources_of(files)

        def texts() -> Iterator[str]:
            for source in sources:
                read = 0
                for text in self.texts_of(source):
                    yield text
                    read += len(text)
                    if read > MOST_FOR_BPE // len(sources):
                        break

        def learn() -> Tokenizer:
            tokenizer = train_bpe(progress(texts(), "training the tokenizer", unit=" texts"), size)
            if tokenizer.get_vocab_size() < size:
                warn(f"--tokenizer bpe:{size}: --data has only enough text for {tokenizer.get_vocab_size()} tokens")
            return tokenizer

        parts = [(len(source), getattr(source, "strategy", "all")) for source in sources]
        name = name_for(files, str(size), str(parts))
        return self.learnt(f"{name}.bpe", files, learn, f"--tokenizer bpe:{size} learns its tokens")

    def texts_of(self, source: Sequence[Path]) -> Iterator[str]:
        chosen = take(lambda: self.documents(source, self.skip_limit), getattr(source, "strategy", "all"))
        for _, (_, pieces) in chosen:
            yield from whole_words(short_pieces(pieces))

    def learnt(self, name: str, files: Sequence[Path], learn: Callable[[], Tokenizer], need: str) -> Vocabulary:
        """A tokenizer that is made from these files, once."""
        if not files or any(map(is_tokens, files)):
            raise UserError(f"{need} from text; give text as --data")

        def build(path: Path) -> dict:
            path.write_text(learn().to_str(), encoding="utf-8")
            return {}

        path = self.folder / "tokens" / name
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
            if "warnings" not in notes:
                warn_of_encodings(files)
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


def name_for(files: Sequence[Path], *parts: str, **ways: object) -> str:
    """A way of reading is named only where it is used, so that the first release's entries still serve."""
    tables = [file.name for file in files if file.suffix.lower() not in JSON_ENDINGS and holds_rows(file)]
    ways |= {"encoding": settings.encoding, "columns": settings.columns, "tables": tables}
    used = {name: way for name, way in ways.items() if way}
    return digest([file.resolve() for file in files], *parts, *([used] if used else []))


def warn_of_encodings(files: Sequence[Path]) -> None:
    """For an entry that has kept no warnings. Reading a file's start is enough to draw that one."""
    for file in files[:100]:
        if not is_tokens(file):
            next(read_text(file), None)


def size_of(files: Sequence[Path]) -> int | None:
    """About how many characters they hold. A compressed file does not tell."""
    is_packed = any(re.search(r"\.(gz|zst|xz|bz2|parquet|tar)$", file.name.lower()) for file in files)
    return None if is_packed else sum(file.stat().st_size for file in files)


def batches_of(texts: Iterable[Text]) -> Iterator[list[Text]]:
    """Enough for the library's threads, and few enough for memory."""
    batch: list[Text] = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text.text) + 1000
        if size >= LONGEST_PIECE:
            yield batch
            batch = []
            size = 0
    yield batch


def short_pieces(pieces: Iterable[str]) -> Iterator[str]:
    for piece in pieces:
        for start in range(0, len(piece), LONGEST_PIECE):
            yield piece[start : start + LONGEST_PIECE]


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
