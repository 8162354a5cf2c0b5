"""GPT-2's tokenizers. Bytes and characters are Hugging Face tokenizers too, so all are saved alike."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from plaintrain import reading
from plaintrain.checkpoints import stored_flags
from plaintrain.cli import Args
from plaintrain.messages import UserError, warn
from plaintrain.pickles import unpickle
from plaintrain.reading import read_json, write_json
from plaintrain.sources import Source, find_folder

END_OF_TEXT = "<|endoftext|>"


class Vocabulary:
    """A tokenizer, the tokens that it puts around a document, and the one that separates two."""

    def __init__(self, tokenizer: Tokenizer, end: str | None = None) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        names = [name for name in (end, END_OF_TEXT, "</s>") if name]
        known = [name for name in names if tokenizer.token_to_id(name) is not None]
        self.tokenizer = tokenizer
        self.end = known[0] if known else END_OF_TEXT
        tokenizer.add_special_tokens([self.end])
        self.end_of_text: int = tokenizer.token_to_id(self.end) or 0
        self.size: int = max(tokenizer.get_vocab().values()) + 1
        self.prefix, self.suffix = frame_of(tokenizer, self.end)
        self.separator = [] if self.end_of_text in self.prefix + self.suffix else [self.end_of_text]

    def encode(self, texts: Sequence[tuple[str, str]]) -> list[list[int]]:
        """The tokens of each (where, text), as transformers gives them."""
        try:
            encoded = self.tokenizer.encode_batch_fast([text for _, text in texts], False, False)
        except Exception as error:  # the library has no narrower class
            for where, text in texts:
                unknown = [repr(c) for c in sorted(set(text)) if self.tokenizer.token_to_id(c) is None]
                if unknown:
                    problem = f"the tokenizer has no token for {', '.join(unknown[:20])}"
                    advice = "take that out, or train a new model with --tokenizer byte"
                    raise UserError(f"{where}: {problem}; {advice}") from error
            raise
        return [self.prefix + found.ids + self.suffix for found in encoded]

    def encode_parts(self, texts: Sequence[tuple[str, str]]) -> list[list[int]]:
        """The same for parts of a document, which have nothing around them."""
        return [tokens[len(self.prefix) : len(tokens) - len(self.suffix)] for tokens in self.encode(texts)]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def opening(self, prompt: str, vocab_size: int) -> list[int]:
        """The tokens that a model of this size starts sampling from."""
        (tokens,) = self.encode_parts([("--prompt", prompt)])
        tokens = self.prefix + tokens
        if not tokens:
            return [min(self.end_of_text, vocab_size - 1)]
        if max(tokens) >= vocab_size:
            raise UserError(f"--prompt has token id {max(tokens)}, but the vocabulary size is {vocab_size}")
        return tokens

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self.tokenizer.to_str(), encoding="utf-8")
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.tokenizer.id_to_token(self.prefix[0]) if self.prefix else self.end,
            "eos_token": self.end,
            "clean_up_tokenization_spaces": False,
        }
        write_json(folder / "tokenizer_config.json", settings)


def frame_of(tokenizer: Tokenizer, known: str) -> tuple[list[int], list[int]]:
    """What the tokenizer adds before a text and after it, such as a BOS. `known` is one token's text."""
    framed = tokenizer.encode(known)
    at = framed.sequence_ids.index(0)
    return framed.ids[:at], framed.ids[at + 1 :]


class CountsCharacters(Protocol):
    def characters(self, files: Sequence[Path]) -> Vocabulary: ...


def choose_vocabulary(
    args: Args,
    source: Source | None,
    files: Sequence[Path],
    meta: Path | None,
    cache: CountsCharacters,
) -> Vocabulary:
    """As --tokenizer says; else the model's own; else that of nanoGPT's `meta`; else GPT-2's."""
    own = own_vocabulary(source, args.tokenizer) if source else None
    if own:
        return own
    if meta and args.tokenizer in (None, "char"):
        return nanogpt_vocabulary(meta)
    if args.training and not (args.tokenizer or files):  # random tokens need GPT-2's size alone
        return Vocabulary(Tokenizer(models.WordLevel({str(n): n for n in range(50256)}, "0")))
    name = args.tokenizer or ("byte" if args.demo and not source else "gpt2")
    if name == "byte":
        return byte_vocabulary()
    if name == "char":
        return cache.characters(files)
    return stored_vocabulary("openai-community/gpt2" if name == "gpt2" else name)


def own_vocabulary(source: Source, wanted: str | None) -> Vocabulary | None:
    """A model's characters are its own, too, and not those of today's data."""
    file = source.file("tokenizer.json")
    if file and wanted in (None, "char"):
        vocabulary = stored_vocabulary(str(file))
        if wanted and vocabulary.tokenizer.pre_tokenizer:
            raise UserError("--tokenizer char: --model was trained on other tokens; leave the flag out")
        return vocabulary
    if wanted:
        return None
    words = source.file("vocab.json")
    merges = source.file("merges.txt")
    if words and merges:  # the older layout
        return byte_level(models.BPE.from_file(str(words), str(merges)), split_words=True)
    warn("--model has no tokenizer files, so GPT-2's is used; give --tokenizer if that is wrong")
    return None


def stored_vocabulary(name: str) -> Vocabulary:
    path = Path(name)
    if not path.is_file():
        path = find_folder(name, "--tokenizer", ["tokenizer*.json"]) / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library has no narrower class
        raise UserError(f"--tokenizer {name}: cannot read {path} as a tokenizer.json ({error})") from error
    settings = path.with_name("tokenizer_config.json")
    end = read_json(settings).get("eos_token") if settings.exists() else None
    if isinstance(end, dict):
        end = end.get("content")
    vocabulary = Vocabulary(tokenizer, end)
    if (vocabulary.prefix or vocabulary.suffix) and was_trained_unframed(path.parent):
        tokenizer.post_processor = None
        return Vocabulary(tokenizer, end)
    return vocabulary


def was_trained_unframed(folder: Path) -> bool:
    """Under data version 1 no BOS was added, so such a run, and a model from it, goes on without one."""
    flags = stored_flags(folder)
    return reading.settings.data_version < 2 or (bool(flags) and flags.get("data_version", 1) < 2)


def byte_vocabulary() -> Vocabulary:
    """Byte n is token n. The library spells printable bytes as themselves, the rest from U+0100."""
    printable = set(pre_tokenizers.ByteLevel.alphabet())
    spare = map(chr, itertools.count(256))
    spellings = {chr(n) if chr(n) in printable else next(spare): n for n in range(256)}
    return byte_level(models.BPE(spellings, []), split_words=False)


def byte_level(model: models.BPE, split_words: bool) -> Vocabulary:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split_words)
    tokenizer.decoder = decoders.ByteLevel()
    return Vocabulary(tokenizer)


def char_tokenizer(characters: Sequence[str]) -> Tokenizer:
    numbers = {character: number for number, character in enumerate(characters)}
    # An unknown-token that does not exist makes a new character an error, and not a silent gap.
    tokenizer = Tokenizer(models.BPE(numbers, [], unk_token="<unknown>"))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def nanogpt_vocabulary(path: Path) -> Vocabulary:
    meta = unpickle(path.read_bytes(), path)
    try:
        characters = [meta["itos"][number] for number in range(len(meta["itos"]))]
        return Vocabulary(char_tokenizer(characters))
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f'{path} should hold "itos", each id\'s character; or give a --tokenizer') from error
