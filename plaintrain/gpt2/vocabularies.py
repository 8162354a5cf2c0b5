"""GPT-2's tokenizers. Bytes and characters are Hugging Face tokenizers too, so all are saved alike."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from plaintrain.checkpoints import stored_flags, stored_state
from plaintrain.gpt2 import tokenizer_settings
from plaintrain.gpt2.tokenizer_settings import Settings
from plaintrain.messages import UserError
from plaintrain.sources import Source, find_folder

END_OF_TEXT = "<|endoftext|>"
END_NAMES = re.compile(r"(?i)<\|?(eos|eot|end_?of_?text)\|?>|\[eos\]")  # in a tokenizer that does not say which it is
BPE_SIZES = range(257, 2**20 + 1)  # the least has just the bytes and the end-of-text


class Vocabulary:
    """A tokenizer, the tokens that it puts around a document, and the one that separates two."""

    def __init__(self, tokenizer: Tokenizer, end: str | None = None) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        names = [name for name in (end, END_OF_TEXT, "</s>") if name]
        known = [name for name in names if tokenizer.token_to_id(name) is not None]
        self.tokenizer = tokenizer
        self.end = known[0] if known else END_OF_TEXT
        self.end_is_new = not known
        self.settings = Settings()  # of the files that it came from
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

    @functools.cached_property
    def fast_encode(self) -> Callable[[str], np.ndarray] | None:
        from plaintrain.gpt2.fast_tokens import encoder_for

        return encoder_for(self.tokenizer)

    def encode_joined(self, where: str, start: str, end: str) -> tuple[list[int], list[int]]:
        """The tokens of each of two texts that follow each other.

        Some tokenizers open every text with a space, which `end` must not get. Then they are encoded as one.
        """
        first, second, whole = self.encode_parts([(where, start), (where, end), (where, start + end)])
        if self.decode(first + second) == self.decode(whole):
            return first, second
        shared = next((n for n, token in enumerate(first) if whole[n : n + 1] != [token]), len(first))
        return whole[:shared], whole[shared:]

    @property
    def stops(self) -> list[int]:
        """The tokens that end a sample."""
        return [self.end_of_text, *self.settings.stops]

    @functools.cached_property
    def token_bytes(self) -> np.ndarray:
        """How many bytes of UTF-8 each token stands for, after another. A special token stands for none."""
        tokenizer = self.tokenizer
        names = [tokenizer.id_to_token(number) or "" for number in range(self.size)]
        if "ByteLevel" in f"{tokenizer.pre_tokenizer} {tokenizer.decoder}":  # a character a byte
            sizes = np.array([len(name) for name in names])
        else:  # what decoding a token adds to a text, such as the space before a word
            before = len(self.decode([self.end_of_text]).encode())
            texts = tokenizer.decode_batch([[self.end_of_text, number] for number in range(self.size)], False)
            sizes = np.array([len(text.encode()) - before for text in texts])
            sizes[[bool(re.fullmatch(r"<0x[0-9A-F]{2}>", name)) for name in names]] = 1  # SentencePiece's bytes
        for number, token in tokenizer.get_added_tokens_decoder().items():
            sizes[number] = 0 if token.special else len(token.content.encode())
        return sizes

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def opening(self, prompt: str, vocab_size: int, is_one_document: bool = False) -> list[int]:
        """The tokens that a model of this size starts sampling from. It may never look past an end-of-text."""
        if is_one_document and self.end in prompt:
            prompt = prompt[prompt.rindex(self.end) :]
        (tokens,) = self.encode_parts([("--prompt", prompt)])
        tokens = self.prefix + tokens
        if not tokens:
            return [min(self.end_of_text, vocab_size - 1)]
        if max(tokens) >= vocab_size:
            raise UserError(f"--prompt has token id {max(tokens)}, but the vocabulary size is {vocab_size}")
        return tokens

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self.tokenizer.to_str(), encoding="utf-8")
        start = self.tokenizer.id_to_token(self.prefix[0]) if self.prefix else None
        self.settings.save(folder, start, self.end)


def frame_of(tokenizer: Tokenizer, known: str) -> tuple[list[int], list[int]]:
    """What the tokenizer adds before a text and after it, such as a BOS. `known` is one token's text."""
    framed = tokenizer.encode(known)
    at = framed.sequence_ids.index(0)
    return framed.ids[:at], framed.ids[at + 1 :]


def bpe_size(name: str | None) -> int | None:
    """The N of bpe:N."""
    kind, _, size = (name or "").partition(":")
    if kind.lower() != "bpe" or Path(str(name)).exists():
        return None
    if not size.isdecimal() or int(size) not in BPE_SIZES:
        raise UserError(f"--tokenizer {name}: give bpe:N, with N from {BPE_SIZES[0]} to {BPE_SIZES[-1]} tokens")
    return int(size)


def own_vocabulary(source: Source, wanted: str | None, like: Vocabulary | None = None) -> Vocabulary | None:
    """A model's characters or merges are its own, too, and not those of today's data."""
    is_learnt = wanted == "char" or bpe_size(wanted)
    if wanted and not is_learnt:
        return None
    settings = Settings.read(source.folders, are_a_models=True)
    file = source.file("tokenizer.json")
    words = source.file("vocab.json")
    merges = source.file("merges.txt")
    if file:
        vocabulary = stored_vocabulary(str(file), like)
    elif words and merges:
        vocabulary = Vocabulary(tokenizer_settings.from_older_layout(words, merges), like.end if like else settings.end)
    else:
        if not wanted and source.config.get("vocab_size") not in range(50257, 50305):  # GPT-2's, or that padded
            raise UserError("--model has no tokenizer files, and its vocabulary is not GPT-2's; give --tokenizer")
        return None
    if wanted and not is_of_kind(vocabulary, wanted, source):
        raise UserError(f"--tokenizer {wanted}: --model was trained on other tokens; leave the flag out")
    vocabulary.settings = settings
    return vocabulary


def is_of_kind(vocabulary: Vocabulary, wanted: str, source: Source) -> bool:
    if wanted == "char":
        return not vocabulary.tokenizer.pre_tokenizer
    return vocabulary.size == bpe_size(wanted) or stored_flags(source.folders[-1]).get("tokenizer") == wanted


def stored_vocabulary(name: str, like: Vocabulary | None = None) -> Vocabulary:
    """A resumed run goes on opening and ending its documents `like` the vocabulary of its checkpoint."""
    path = Path(name)
    if not path.is_file():
        path = find_folder(name, "--tokenizer", tokenizer_settings.FILES) / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library has no narrower class
        raise UserError(f"--tokenizer {name}: cannot read {path} as a tokenizer.json ({error})") from error
    settings = Settings.read([path.parent])
    end = like.end if like else settings.end or guess_end(tokenizer)
    vocabulary = Vocabulary(tokenizer, end)
    is_bare = not (like.prefix or like.suffix) if like else stored_state(path.parent).get("lacks_bos")
    if is_bare and (vocabulary.prefix or vocabulary.suffix):
        tokenizer.post_processor = None
        vocabulary = Vocabulary(tokenizer, end)
    vocabulary.settings = settings
    return vocabulary


def guess_end(tokenizer: Tokenizer) -> str | None:
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    usual = [name for name in (END_OF_TEXT, "</s>") if tokenizer.token_to_id(name) is not None]
    return next(iter(usual + list(filter(END_NAMES.fullmatch, added))), None)


def byte_vocabulary() -> Vocabulary:
    """Byte n is token n."""
    spellings = tokenizer_settings.bytes_by_letter()
    return Vocabulary(tokenizer_settings.on_bytes(models.BPE(spellings, []), split_words=False))


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """GPT-2's kind: it splits words off, and then merges the commonest pair of tokens until there are `size`."""
    tokenizer = tokenizer_settings.on_bytes(models.BPE(), split_words=True)
    every_byte = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size - 1, initial_alphabet=every_byte, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer


def made_up_vocabulary() -> Vocabulary:
    """Random tokens need GPT-2's size alone."""
    vocabulary = Vocabulary(Tokenizer(models.WordLevel({str(n): n for n in range(50256)}, "0")))
    vars(vocabulary)["token_bytes"] = np.zeros(vocabulary.size, int)
    return vocabulary


def char_tokenizer(characters: Sequence[str]) -> Tokenizer:
    numbers = {character: number for number, character in enumerate(characters)}
    # An unknown-token that does not exist makes a new character an error, and not a silent gap.
    tokenizer = Tokenizer(models.BPE(numbers, [], unk_token="<unknown>"))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def nanogpt_vocabulary(path: Path) -> Vocabulary:
    from plaintrain.pickles import unpickle

    meta = unpickle(path.read_bytes(), path)
    try:
        characters = [meta["itos"][number] for number in range(len(meta["itos"]))]
        return Vocabulary(char_tokenizer(characters))
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f'{path} should hold "itos", each id\'s character; or give a --tokenizer') from error
