"""Tokens that are made once, from text or a format that cannot be mapped, and then mapped from disk."""

import dataclasses
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import Timeout
from tokenizers import Tokenizer

from plaintrain.caching import cached, digest, entry, key_there, remembered, stamp
from plaintrain.caching.code import code_of
from plaintrain.cli import Args
from plaintrain.context import context
from plaintrain.gpt2 import corpus
from plaintrain.gpt2.corpus import is_tokens, sources_of
from plaintrain.gpt2.token_streams import Parts, mapped, unmapped
from plaintrain.gpt2.vocabularies import Vocabulary, char_tokenizer, train_bpe
from plaintrain.messages import UserError, progress, warn
from plaintrain.order import held_out_share, prefetch
from plaintrain.reading import Skips, pooled_skips
from plaintrain.shared_flags import skip_limit_of

LONGEST_PIECE = 1 << 20  # characters; while it works, the library holds some 100 bytes for each
MOST_FOR_BPE = 1 << 30  # characters that merges are learnt from, since every distinct word is held in memory


class Text(NamedTuple):
    where: str
    text: str
    before: list[int]  # the tokens that lead up to it, if it opens a document


@dataclasses.dataclass
class TokenCache:
    args: Args
    documents: Callable  # (files, skip limit) -> each document's (where, pieces of text)

    def read_source(
        self, files: Sequence[Path], flag: str, is_first: bool, vocabulary: Vocabulary, read_tokens: Callable
    ) -> Parts:
        """Its tokens stay on disk."""
        if is_tokens(files[0], self.args.dataset):
            return [(str(path), unmapped(read_tokens(path, self.args))) for path in files]
        parts: Parts = []
        for some, tokens in self.tokenize(files, vocabulary, flag):
            where = corpus.name_of(some, flag)
            parts += [(where, np.array(vocabulary.separator, np.int64))] if parts or not is_first else []
            parts.append((where, tokens))
        return parts

    def tokenize(self, files: Sequence[Path], vocabulary: Vocabulary, flag: str = "--data") -> list[tuple[list, Any]]:
        """(some of the files, their documents' tokens with an end-of-text between each two), for all of them.

        Each is an entry of the cache. A rank first makes those that no other is making, and then waits for the rest.
        That wait is for a file's lock, so it has no timeout, and it ends if the holder dies.
        """
        strategy = getattr(files, "strategy", "all")
        limit = skip_limit_of(flag, self.args)
        is_by_file = strategy == "all" and getattr(self.documents, "is_by_file", False)
        bundles = bundles_of(files) if is_by_file else [files]
        settings = digest(self.reading(), vocabulary.tokenizer.to_str(), vocabulary.end, strategy)
        dtype = "<u2" if vocabulary.size <= 2**16 else "<u4"

        def opened(some: Sequence[Path], wait: bool = True) -> Any:
            def build(partial: Path) -> dict:
                with open(partial, "wb") as out, pooled_skips() as notes:
                    out.writelines(self.encoded(self.chosen(some, limit), vocabulary, dtype, notes, bar))
                return notes

            return cached(path_of(some), key_of(some), build, wait=wait)

        def key_of(some: Sequence[Path]) -> str:
            return digest([stamp(file) for file in some])

        def path_of(some: Sequence[Path]) -> Path:
            return entry(self.args.cache_dir, "tokens", [file.resolve() for file in some], settings, suffix=".bin")

        found = []
        skips = Skips(limit)
        good = 0
        with progress(None, "tokenizing", unit="B", unit_scale=True) as bar:
            for some in bundles:
                if key_there(path_of(some)) != key_of(some):
                    with suppress(Timeout), opened(some, wait=False):
                        pass
            for some in bundles:
                with opened(some) as notes:
                    tokens = mapped(path_of(some), dtype, notes["bytes"])
                found += [(list(some), unmapped(tokens))] if notes["documents"] else []
                skips.reasons |= notes["skipped"]
                good += notes["good"]
        skips.report(good)
        return found

    def encoded(
        self, documents: Iterable, vocabulary: Vocabulary, dtype: str, notes: dict, bar: Any
    ) -> Iterator[bytes]:
        """The file's bytes. Both libraries let go of Python's lock, so threads keep all the cores busy."""
        between = vocabulary.suffix + vocabulary.separator + vocabulary.prefix
        fast_encode = vocabulary.fast_encode
        notes["documents"] = 0

        def texts() -> Iterator[Text]:
            for where, pieces in documents:
                before = between if notes["documents"] else vocabulary.prefix
                notes["documents"] += 1
                for text in whole_words(pieces):
                    yield Text(where, text, before)
                    before = []
                    bar.update(len(text))

        def encode(some: list[Text]) -> bytes:
            each = (
                [fast_encode(x.text) for x in some] if fast_encode else vocabulary.encode_parts([x[:2] for x in some])
            )
            arrays = [
                np.asarray(part, dtype) for x, tokens in zip(some, each, strict=True) for part in (x.before, tokens)
            ]
            return np.concatenate(arrays).tobytes() if arrays else b""

        threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        yield from prefetch(
            encode, batches_of(texts()), min(threads, 16) if fast_encode else 0
        )  # the other has its own
        yield np.asarray(vocabulary.suffix, dtype).tobytes()

    def characters(self, files: Sequence[Path]) -> Vocabulary:
        """A token for each character that these files have."""

        def learn() -> Tokenizer:
            seen: set[str] = set()
            for _, pieces in self.documents(files, self.args.skip_limit):
                for piece in pieces:
                    seen.update(piece)
            return char_tokenizer(sorted(seen))

        return self.learnt(self.path(files, "char"), files, learn, "--tokenizer char takes its characters")

    def texts_of(self, source: Sequence[Path]) -> Iterator[str]:
        return (text for _, pieces in self.chosen(source, self.args.skip_limit) for text in whole_words(pieces))

    def text_bytes(self, source: Sequence[Path]) -> int:
        note = self.path(source, getattr(source, "strategy", "all"), [stamp(file) for file in source])
        return remembered(note, lambda: {"bytes": sum(len(text.encode()) for text in self.texts_of(source))})["bytes"]

    def unlearnt_bytes(self, source: Sequence[Path]) -> int:
        """The end of a source, which a BPE never sees. What is held out, a number of tokens, must lie within it."""
        args = self.args
        if args.val_data or is_tokens(source[0]):
            return 0
        size = self.text_bytes(source)
        if args.val_num is not None:
            return min(8 * args.val_num * (args.seq_len or 1024), size // 2)
        share = held_out_share(args.val_fraction)
        return int(size * min(1.25 * share, (1 + share) / 2))

    def bpe(self, files: Sequence[Path], size: int) -> Vocabulary:
        sources = sources_of(files)

        def texts() -> Iterator[str]:
            for source in sources:
                left = min(self.text_bytes(source) - self.unlearnt_bytes(source), MOST_FOR_BPE // len(sources))
                for text in self.texts_of(source):
                    yield text.encode()[:left].decode(errors="ignore")
                    left -= len(text.encode())
                    if left <= 0:
                        break

        def learn() -> Tokenizer:
            tokenizer = train_bpe(progress(texts(), "training the tokenizer", unit=" texts"), size)
            if tokenizer.get_vocab_size() < size:
                warn(f"--tokenizer bpe:{size}: --data has only enough text for {tokenizer.get_vocab_size()} tokens")
            return tokenizer

        parts = [(len(source), getattr(source, "strategy", "all"), self.unlearnt_bytes(source)) for source in sources]
        return self.learnt(
            self.path(files, "bpe", size, parts), files, learn, f"--tokenizer bpe:{size} learns its tokens"
        )

    def chosen(self, source: Sequence[Path], limit: float) -> Iterator[tuple[str, Iterator[str]]]:
        """The documents that a mixture keeps of it."""
        from plaintrain.rows.mixtures import take

        kept = take(lambda: self.documents(source, limit), getattr(source, "strategy", "all"))
        return (document for _, document in kept)

    def learnt(self, path: Path, files: Sequence[Path], learn: Callable[[], Tokenizer], need: str) -> Vocabulary:
        """A tokenizer that is made from these files, once."""
        if not files or any(map(is_tokens, files)):
            raise UserError(f"{need} from text; give text as --data")

        def build(partial: Path) -> dict:
            partial.write_text(learn().to_str(), encoding="utf-8")
            return {}

        with cached(path, digest([stamp(file) for file in files]), build):
            return Vocabulary(Tokenizer.from_file(str(path)))

    def reading(self) -> list:
        return [context.encoding, context.columns, context.as_text, code_of(self.documents, TokenCache, Vocabulary)]

    def path(self, files: Sequence[Path], *settings: object) -> Path:
        places = [file.resolve() for file in files]
        return entry(self.args.cache_dir, "tokens", places, self.reading(), settings, suffix=".bin")


def file_by_file(documents: Any) -> Any:
    """Marks a reader whose documents depend on their own file alone. Any other is given all of a source at once."""
    documents.is_by_file = True
    return documents


def bundles_of(files: Sequence[Path]) -> list[list[Path]]:
    """Each file alone, unless there are very many small ones. Their names say where a bundle ends, so that it stays."""
    bundles: list[list[Path]] = [[]]
    for file in files:
        bundles[-1].append(file)
        if len(files) <= 1000 or file.stat().st_size > 2**20 or zlib.crc32(os.fsencode(file.name)) % 100 == 0:
            bundles.append([])
    return list(filter(None, bundles))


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
    for piece in short_pieces(pieces):
        cut = re.search(r"(?<=\S) \S", piece) or re.search(r"(?<=\S)\n", piece)
        if rest and (cut or len(rest) > 1 << 22):  # text with no break must be cut somewhere
            at = cut.start() if cut else 0
            yield rest + piece[:at]
            rest = piece[at:]
        else:
            rest += piece
    yield rest
