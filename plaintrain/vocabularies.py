from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from plaintrain.messages import UserError
from plaintrain.pickles import unpickle
from plaintrain.reading import read_json, write_json
from plaintrain.sources import find_folder

END_OF_TEXT = "<|endoftext|>"


class Vocabulary:
    """A Hugging Face tokenizer, and the token that separates documents. Bytes and characters are tokenizers too."""

    def __init__(self, tokenizer: Tokenizer, end: str | None = None) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        known = [name for name in (end, END_OF_TEXT, "</s>") if name and tokenizer.token_to_id(name) is not None]
        self.tokenizer, self.end = tokenizer, known[0] if known else END_OF_TEXT
        tokenizer.add_special_tokens([self.end])
        self.end_of_text: int = tokenizer.token_to_id(self.end) or 0
        self.size: int = max(tokenizer.get_vocab().values()) + 1

    def encode(self, texts: Sequence[tuple[str, str]]) -> list[list[int]]:
        """The tokens of each (where, text)."""
        try:
            return [found.ids for found in self.tokenizer.encode_batch_fast([text for _, text in texts], False, False)]
        except Exception as error:  # the library has no narrower class
            for where, text in texts:
                if unknown := [c for c in sorted(set(text)) if self.tokenizer.token_to_id(c) is None]:
                    problem = f"the tokenizer has no token for {', '.join(map(repr, unknown[:20]))}"
                    advice = "take that out, or train a new model with --tokenizer byte"
                    raise UserError(f"{where}: {problem}; {advice}") from error
            raise

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self.tokenizer.to_str(), encoding="utf-8")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": self.end, "eos_token": self.end}
        write_json(folder / "tokenizer_config.json", settings | {"clean_up_tokenization_spaces": False})


def stored_vocabulary(name: str) -> Vocabulary:
    path = Path(name)
    path = path if path.is_file() else find_folder(name, "--tokenizer", ["tokenizer*.json"]) / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library has no narrower class
        raise UserError(f"--tokenizer {name}: cannot read {path} as a tokenizer.json ({error})") from error
    settings = path.with_name("tokenizer_config.json")
    end = read_json(settings).get("eos_token") if settings.exists() else None
    return Vocabulary(tokenizer, end.get("content") if isinstance(end, dict) else end)


def byte_vocabulary() -> Vocabulary:
    """Byte n is token n. The library spells bytes as letters: printable ones as themselves, the rest from U+0100."""
    letters = set(pre_tokenizers.ByteLevel.alphabet())
    spare = map(chr, itertools.count(256))
    spellings = {chr(n) if chr(n) in letters else next(spare): n for n in range(256)}
    return byte_level(models.BPE(spellings, []), split_words=False)


def byte_level(model: models.BPE, split_words: bool) -> Vocabulary:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split_words)
    tokenizer.decoder = decoders.ByteLevel()
    return Vocabulary(tokenizer)


def char_tokenizer(characters: Sequence[str]) -> Tokenizer:
    # Naming an unknown-token that does not exist makes a new character an error, and not a silent gap.
    tokenizer = Tokenizer(models.BPE({char: n for n, char in enumerate(characters)}, [], unk_token="<unknown>"))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def nanogpt_vocabulary(path: Path) -> Vocabulary:
    meta = unpickle(path.read_bytes(), path)
    try:
        return Vocabulary(char_tokenizer([meta["itos"][n] for n in range(len(meta["itos"]))]))
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f'{path} should hold "itos", each id\'s character; or give a --tokenizer') from error
