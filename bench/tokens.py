"""Tokenising parquet shards with GPT-2's tokenizer, from an empty cache, beside bare tiktoken on the same documents.

    python bench/tokens.py TEXT_FILE

Documents are stretches of 3,000 characters from it. Our side also reads the shards and writes the cache.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import harness
import pyarrow as pa
from pyarrow import parquet

import train_gpt2
from plaintrain.gpt2.token_cache import TokenCache
from plaintrain.gpt2.vocabularies import stored_vocabulary


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds of all cores, and of the clock."""
    began = time.process_time(), time.perf_counter()
    work()
    return time.process_time() - began[0], time.perf_counter() - began[1]


def one_round(documents: list[str], shards: list[Path], cache: Path) -> list[float]:
    vocabulary = stored_vocabulary("openai-community/gpt2")
    encode = vocabulary.fast_encode
    assert encode is not None
    reader = TokenCache(train_gpt2.parse_args(["--cache-dir", str(cache)]), train_gpt2.documents)
    ours, clock = timed(lambda: reader.tokenize(shards, vocabulary))
    bare, _ = timed(lambda: [encode(text) for text in documents])
    slow, _ = timed(lambda: vocabulary.encode_parts([("", text) for text in documents[::10]]))
    megabytes = sum(len(text.encode()) for text in documents) / 1e6
    return [ours / megabytes, bare / megabytes, 10 * slow / megabytes, ours / bare, ours / clock]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--documents", type=int, default=20_000)
    options = parser.parse_args()
    text = options.text.read_text("utf-8")
    starts = random.Random(0).choices(range(len(text)), k=options.documents)
    documents = [text[start : start + 3000] for start in starts]
    with tempfile.TemporaryDirectory() as name:
        shards = [Path(name, f"{number}.parquet") for number in range(4)]
        for number, shard in enumerate(shards):
            parquet.write_table(pa.table({"text": documents[number::4]}), shard, row_group_size=1000)
        rounds = [one_round(documents, shards, Path(name, f"cache-{number}")) for number in range(3)]
    ours, bare, slow, ratio, cores = map(statistics.median, zip(*rounds, strict=True))
    print(f"CPU-seconds a MB: ours {ours:.3f}, tiktoken {bare:.3f} ({ratio:.2f}x), the tokenizers library {slow:.3f}")
    print(f"{cores:.2f} cores were busy")
    print(harness.hardware())


if __name__ == "__main__":
    main()
