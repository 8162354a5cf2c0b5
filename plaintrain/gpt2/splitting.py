"""From sources of text or tokens to one stream to train on, and one that is held out."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plaintrain import order
from plaintrain.caching import entry, remembered
from plaintrain.caching.code import code_of
from plaintrain.checkpoints.held_out import has_old_split, learnt_before, note_learnt, say_learnt
from plaintrain.cli import Args
from plaintrain.gpt2 import corpus
from plaintrain.gpt2.token_cache import TokenCache
from plaintrain.gpt2.token_streams import Parts, Stream, Stretch
from plaintrain.gpt2.vocabularies import Vocabulary, bpe_size
from plaintrain.messages import UserError, say
from plaintrain.rows import data_files


def split(
    files: Sequence[Path],
    val_files: Sequence[Path],
    vocabulary: Vocabulary,
    cache: TokenCache,
    read_tokens: Callable,
    cut: Callable,
) -> tuple[Parts, Parts]:
    """Without `val_files`, the end of each source is held out. `cut(parts)` makes the trainer's `Windows`."""
    args = cache.args

    def read(files: Sequence[Path], flag: str) -> tuple[Any, list[Stream]]:
        """All of them as windows, and each source alone."""
        sources = enumerate(corpus.sources_of(files))
        each = [cache.read_source(source, flag, n == 0, vocabulary, read_tokens) for n, source in sources]
        whole = cut([part for parts in each for part in parts])
        if files and not len(whole):
            raise UserError(f"{flag} {files[0]} gives {whole.size} tokens; there must be at least 2")
        if files:
            whole.stream.fingerprint()  # for its check of the ids
        return whole, [Stream(parts, whole.vocab_size) for parts in each]

    whole, sources = read(files, "--data")
    as_read = sources
    given, _ = read(val_files, "--val-data")
    is_text = files and val_files and not corpus.is_tokens(files[0], args.dataset)
    if is_text and args.training and not has_old_split(args):
        sources = less_held_out(sources, given.stream, vocabulary.end_of_text, args.cache_dir)
    if args.dataset == "generated":
        tokens = torch.randint(1, whole.vocab_size, [2**20], generator=order.generator(args.seed))
        whole = cut([("--data", tokens.numpy())])
        sources = [whole.stream]
    weights = corpus.weights_of(files)
    total = 0 if val_files else held_out_size(whole, args)
    least = args.seq_len + 1 if args.val_num is None and args.val_fraction is None else None
    sizes = [source.size for source in sources]
    held_out = share_out(total, sizes, weights, least)
    is_guarded = files and total and not has_old_split(args)
    if is_guarded and bpe_size(args.tokenizer) and not corpus.is_tokens(files[0], args.dataset):
        room = map(cache.unlearnt_bytes, corpus.sources_of(files))
        held_out = [last_within(*each, vocabulary) for each in zip(sources, held_out, room, strict=True)]
    kept = [size - held for size, held in zip(sizes, held_out, strict=True)]
    if val_files:  # it may have cut documents out, but a later run will know the files whole
        note_learnt({mark: 0 for source in as_read for mark in file_ends(source)}, args)  # none is left untouched
    else:
        kept = with_all_learnt(sources, kept, args)
    train: Parts = []
    val: Parts = list(given.parts)
    for source, size in zip(sources, kept, strict=True):
        train += source.cut(0, size) if size else []
        val += source.cut(size, source.size) if size < source.size else []
    if is_guarded:
        each, count = unseen_parts(sources, kept, vocabulary.end_of_text, args.cache_dir)
        val = list(itertools.chain(*each))
        if count:
            say(f"data:   not scoring {count:,} held-out documents that are trained on too")
    if (most := most_to_score(args)) < sum(len(tokens) for _, tokens in val):
        val = Stream(val, whole.vocab_size).cut(0, int(most)) if most > 1 else []
    if weights:
        train = by_weight(sources, kept, weights)
    if not len(cut(train if args.training else val)):
        purpose = "train" if args.training else "validate"
        raise UserError(f"too few tokens to {purpose} on; see --val-data, --val-fraction and --val-num")
    train_size, val_size = (sum(len(tokens) for _, tokens in parts) for parts in (train, val))
    say(f"data:   {train_size:,} tokens to train on, {val_size:,} held out, in windows of {args.seq_len}")
    return train, val


def most_to_score(args: Args) -> float:
    """Training validates many times, so it takes only the first tokens of a large set: as many as llm.c does."""
    if has_old_split(args):
        return math.inf
    if args.val_num is not None:
        return args.val_num * args.seq_len + 1
    return 10 * 2**20 + 1 if args.training else math.inf


def held_out_size(data: Any, args: Args) -> int:
    """In tokens. By default 5%, up to a million, and none of under 20 windows."""
    if args.val_num is not None:
        return args.val_num * args.seq_len + (args.val_num > 0)
    if args.val_fraction is not None:
        return data.size - int(data.size * (1 - args.val_fraction))
    if args.dataset == "generated":  # there is nothing to learn, so one window will do
        return args.seq_len + 1
    if len(data) < 20:
        return 0
    return min(data.size // 20, 2**20)


def share_out(total: int, sizes: list[int], weights: list[float] | None, window: int | None) -> list[int]:
    """Each source's part of `total`, by size. Given a `window`, by weight instead, from one window to a 20th."""
    if window and total and len(sizes) > 1:
        shares = np.divide(weights or sizes, sum(weights or sizes))
        return [min(size // 20, max(window, round(total * share))) for size, share in zip(sizes, shares, strict=True)]
    ends = [min(total, sum(sizes)) * int(end) // max(1, sum(sizes)) for end in np.cumsum([0, *sizes])]
    return np.diff(ends).tolist()


def last_within(source: Stream, most: int, room: int, vocabulary: Vocabulary) -> int:
    """How many of its last tokens, up to `most`, lie within its last `room` bytes."""
    if not most:
        return 0
    last = source.read(source.size - most, source.size)[::-1]
    return int((np.cumsum(vocabulary.token_bytes[last]) <= room).sum())


def with_all_learnt(sources: list[Stream], kept: list[int], args: Args) -> list[int]:
    """Each source's training part, grown to take in all that the checkpoint has been trained on.

    A run notes how many tokens it left untouched at the end of each file, which it knows by its last tokens.
    """
    runs = learnt_before(args)
    grown = []
    untouched: dict[str, int] = {}
    for source, size in zip(sources, kept, strict=True):
        ends = file_ends(source)
        size = max([size, *(end - run[mark] for run in runs for mark, end in ends.items() if mark in run)])
        untouched |= {mark: max(0, end - size) for mark, end in ends.items()}
        grown.append(size)
    note_learnt(untouched, args)
    say_learnt(sum(grown) - sum(kept), "tokens")
    return grown


def file_ends(source: Stream) -> dict[str, int]:
    """Where its last files end, by a checksum of more tokens than a licence at the end of a book has."""
    ends = {}
    for (_, tokens), end in list(zip(source.parts, source.offsets[1:].tolist(), strict=True))[-512:]:
        if len(tokens) > 1:  # and not just the separator between two files
            last = np.asarray(tokens[-(2**13) :]).astype("<u4")
            ends[hashlib.sha256(last.data).hexdigest()[:16]] = end
    return ends


def less_held_out(sources: list[Stream], val: Stream, end: int, cache_dir: Path) -> list[Stream]:
    """A given set is scored whole, so it is training that loses the documents in both."""
    (_, *each), count = unseen_parts([val, *sources], [val.size] + [0] * len(sources), end, cache_dir)
    # A source that loses all keeps one token, by which `by_weight` can name it.
    rest = [Stream(parts or x.cut(0, 1), val.vocab_size) for parts, x in zip(each, sources, strict=True)]
    is_most = 2 * sum(x.size for x in rest) < sum(x.size for x in sources)
    return rest if data_files.leaves_out(count, is_most, "documents") else sources


def unseen_parts(sources: list[Stream], kept: list[int], end: int, cache_dir: Path) -> tuple[list[Parts], int]:
    """Each source from `kept` on, less the documents that also lie before some `kept`; and how many those are."""
    note = entry(cache_dir, "repeats", [x.size and x.fingerprint() for x in sources], kept, end, code_of(find_repeats))
    repeats = remembered(note, lambda: {"spans": find_repeats(sources, kept, end)})["spans"]
    each: list[Parts] = [[] for _ in sources]
    for parts, source, start, spans in zip(each, sources, kept, repeats, strict=True):
        for first, stop in [*spans, (source.size, source.size)]:
            parts += source.cut(start, first) if start < first else []
            start = stop
    return each, sum(map(len, repeats))


def find_repeats(sources: list[Stream], kept: list[int], end: int) -> list[list[tuple[int, int]]]:
    """In each source, the (start, stop) of the held-out documents that also lie whole in some training part."""

    def text(source: Stream, start: int, stop: int) -> bytes:
        return source.read(start, stop).astype("<u4").tobytes()

    documents = [documents_in(source, end) for source in sources]
    held = [found[found[:, 1] > size] for found, size in zip(documents, kept, strict=True)]
    marks = np.concatenate(held)[:, 2]
    trained = set()
    shared_marks = []
    for source, found, size in zip(sources, documents, kept, strict=True):
        alike = found[(found[:, 1] <= size) & np.isin(found[:, 2], marks)]
        trained |= {hashlib.sha256(text(source, start, stop)).digest() for start, stop, _ in alike}
        shared_marks += alike[:, 2].tolist()
    repeats = []
    for source, found in zip(sources, held, strict=True):
        spans = found[np.isin(found[:, 2], shared_marks), :2].tolist()
        is_trained = [hashlib.sha256(text(source, *span)).digest() in trained for span in spans]
        repeats.append([(start, min(stop + 1, source.size)) for start, stop in itertools.compress(spans, is_trained)])
    return repeats


def documents_in(source: Stream, end: int) -> np.ndarray:
    """A row for each: its start, its stop, and a mark that is quick to find and that few other documents share."""
    ends = [np.array([-1])]
    sums = [np.array([0])]  # of the tokens up to each end
    total = 0
    for start in range(0, source.size, 1 << 24):
        tokens = source.read(start, start + (1 << 24))
        running = total + np.cumsum(tokens, dtype=np.int64)
        places = np.flatnonzero(tokens == end)
        ends.append(start + places)
        sums.append(running[places])
        total = int(running[-1])
    bounds = np.concatenate([*ends, [source.size]])
    lengths = np.diff(bounds) - 1
    marks = np.diff(np.concatenate([*sums, [total + end]])) + (lengths << 40)
    return np.stack([bounds[:-1] + 1, bounds[1:], marks], axis=1)[lengths > 0]


def by_weight(sources: Sequence[Stream], sizes: list[int], weights: list[float]) -> Parts:
    """An epoch is as long as it must be to hold every source whole, and the others repeat to fill their share."""
    shares = [weight / sum(weights) for weight in weights]
    epoch = max(size / share for size, share in zip(sizes, shares, strict=True))
    parts: Parts = []
    for source, size, share in zip(sources, sizes, shares, strict=True):
        where, _ = source.parts[0]
        if size < 2:
            raise UserError(f"{where} has no tokens left to train on; see --val-data, --val-fraction and --val-num")
        length = round(epoch * share)
        parts.append((where, Stretch(functools.partial(read_around, source, size), range(length))))
        say(f"data:   {share:.1%} from {where}: {size:,} tokens, {length / size:.2f} times an epoch")
    return parts


def read_around(source: Stream, size: int, start: int, stop: int) -> np.ndarray:
    """From the source's first `size` tokens, repeated without end."""
    pieces = [np.empty(0, np.int64)]
    while start < stop:
        at = start % size
        pieces.append(source.read(at, min(size, at + stop - start)))
        start += len(pieces[-1])
    return np.concatenate(pieces, dtype=np.int64, casting="unsafe")
