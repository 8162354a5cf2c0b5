"""Tokens that are made once, from text or a format that cannot be mapped, and then mapped from disk."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from plaintrain.caching import cached, digest, entry, remembered, stamp
from plaintrain.caching.code import code_of
from plaintrain.cli import Args
from plaintrain.context import context
from plaintrain.gpt2 import corpus
from plaintrain.gpt2.corpus import is_tokens, sources_of
from plaintrain.gpt2.token_streams import Parts, unmapped
from plaintrain.gpt2.vocabularies import Vocabulary, char_tokenizer, train_bpe
from plaintrain.messages import UserError, progress, warn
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
        where = corpus.name_of(files, flag)
        separator: Parts = [] if is_first else [(where, np.array(vocabulary.separator, np.int64))]
        return [*separator, (where, unmapped(self.tokenize(files, vocabulary, flag)))]

    def tokenize(self, files: Sequence[Path], vocabulary: Vocabulary, flag: str = "--data") -> np.ndarray:
        """The documents' tokens, with an end-of-text between each two."""
        strategy = getattr(files, "strategy", "all")
        limit = skip_limit_of(flag, self.args)
        between = vocabulary.suffix + vocabulary.separator + vocabulary.prefix

        def texts() -> Iterator[Text]:
            before = vocabulary.prefix
            for where, pieces in self.chosen(files, limit):
                for text in whole_words(pieces):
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

        path = self.path(files, vocabulary.tokenizer.to_str(), vocabulary.end, strategy)
        return cached_tokens(path, files, "<u2" if vocabulary.size <= 2**16 else "<u4", encoded(), limit)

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
        share = 0.05 if args.val_fraction is None else args.val_fraction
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

    def path(self, files: Sequence[Path], *settings: object) -> Path:
        reading = [context.encoding, context.columns, context.as_text, code_of(self.documents, TokenCache)]
        places = [file.resolve() for file in files]
        return entry(self.args.cache_dir, "tokens", places, reading, settings, suffix=".bin")


def cached_tokens(path: Path, files: Sequence[Path], dtype: str, pieces: Iterable, limit: float = 0) -> np.ndarray:
    """What `pieces` makes of these files. It is run only if the cache lacks them, or one of them has changed."""

    def build(partial: Path) -> dict:
        with open(partial, "wb") as out:
            out.writelines(np.asarray(piece, dtype).tobytes() for piece in pieces)
        return {"limit": limit}

    def is_stale(notes: dict) -> bool:
        """If rows may have been skipped, a lower limit has to count them again."""
        return limit < notes["limit"] and bool(notes["warnings"])

    with cached(path, digest([stamp(file) for file in files]), build, is_stale) as notes:
        return np.memmap(path, dtype, "r") if notes["bytes"] else np.empty(0, dtype)  # which cannot be mapped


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
    for piece in short_pieces(pieces):
        cut = re.search(r"(?<=\S) \S", piece) or re.search(r"(?<=\S)\n", piece)
        if rest and (cut or len(rest) > 1 << 22):  # text with no break must be cut somewhere
            at = cut.start() if cut else 0
            yield rest + piece[:at]
            rest = piece[at:]
        else:
            rest += piece
    yield rest
