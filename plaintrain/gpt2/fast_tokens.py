"""GPT-2's own tokenizer by tiktoken, which gives the same ids as the tokenizers library in a fraction of the time."""

import importlib.util
import json
from collections.abc import Callable

import numpy as np
from tokenizers import Tokenizer

from plaintrain.caching import digest
from plaintrain.gpt2.tokenizer_settings import bytes_by_letter

# GPT-2's rule for words. With the group, all but the lookahead goes to the faster of tiktoken's two regex engines.
WORDS = r"(?:'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)|\s+(?!\S)|\s"
GPT2 = "96935dfee01bf9530dcceeaeca96795f"  # of its settings. With other merges the two libraries need not agree.


def encoder_for(tokenizer: Tokenizer) -> Callable[[str], np.ndarray] | None:
    if tokenizer.get_vocab_size() != 50257 or not importlib.util.find_spec("tiktoken"):
        return None
    stored = json.loads(tokenizer.to_str())
    if digest(settings_of(stored)) != GPT2:
        return None
    import tiktoken

    special = {token["content"]: token["id"] for token in stored["added_tokens"]}
    byte_of = bytes_by_letter()
    ranks = {
        bytes(map(byte_of.__getitem__, name)): n for name, n in stored["model"]["vocab"].items() if name not in special
    }
    encoding = tiktoken.Encoding("gpt2", pat_str=WORDS, mergeable_ranks=ranks, special_tokens=special)

    def encode(text: str) -> np.ndarray:
        try:
            return encoding.encode_to_numpy(text, allowed_special="all")
        except ValueError:  # its regex gives up on a million spaces in a row
            return np.array(tokenizer.encode(text, add_special_tokens=False).ids)

    return encode


def settings_of(stored: dict) -> list:
    """All that has a say in the ids."""
    splitter = stored["pre_tokenizer"] or {}
    splitting = [splitter.get(name) for name in ("type", "add_prefix_space", "use_regex")]
    added = [
        [token[name] for name in ("content", "id", "lstrip", "rstrip", "single_word")]
        for token in stored["added_tokens"]
    ]
    model = stored["model"]
    merging = [bool(model.get(name)) for name in ("dropout", "ignore_merges", "end_of_word_suffix")]
    return [stored["normalizer"], splitting, added, merging, sorted(model["vocab"].items()), model.get("merges")]
