"""What transformers keeps beside a tokenizer: its pad and start tokens, its chat template, the ids that stop a sample.

Training needs few of them, but a model that is tuned here must not lose any.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from plaintrain.reading import read_json, write_json

FILES = ["tokenizer*.json", "special_tokens_map.json", "chat_template.jinja"]
TOKEN_IDS = ["bos_token_id", "eos_token_id", "pad_token_id"]
# Besides the named tokens. The other keys say how to build a tokenizer, and ours is saved built.
KEPT = ["chat_template", "additional_special_tokens", "extra_special_tokens", "padding_side", "truncation_side"]


@dataclasses.dataclass
class Settings:
    tokenizer: dict = dataclasses.field(default_factory=dict)  # from tokenizer_config.json
    token_ids: dict = dataclasses.field(default_factory=dict)  # from a model's config.json
    generation: dict = dataclasses.field(default_factory=dict)  # its generation_config.json
    templates: dict[Path, bytes] = dataclasses.field(default_factory=dict)  # by their place in the folder

    @classmethod
    def read(cls, folders: Sequence[Path], are_a_models: bool = False) -> Settings:
        """The first folder that has a file wins, as an adapter's does over its base's."""

        def first(name: str) -> dict:
            return next((read_json(folder / name) for folder in folders if (folder / name).exists()), {})

        stored = first("special_tokens_map.json") | first("tokenizer_config.json")
        named = {key: text_of(value) for key, value in stored.items() if key.endswith("_token")}
        settings = cls({key: text for key, text in named.items() if isinstance(text, str)})
        settings.tokenizer |= {key: text_of(stored[key]) for key in KEPT if key in stored}
        for folder in reversed(folders):
            for file in [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]:
                settings.templates[file.relative_to(folder)] = file.read_bytes()
        if are_a_models:
            settings.tokenizer |= {key: stored[key] for key in ["model_max_length"] if key in stored}
            settings.token_ids = {key: value for key, value in first("config.json").items() if key in TOKEN_IDS}
            settings.generation = first("generation_config.json")
        return settings

    @property
    def end(self) -> str | None:
        return self.tokenizer.get("eos_token")

    @property
    def stops(self) -> list[int]:
        ids = (self.token_ids | self.generation).get("eos_token_id")
        return [number for number in (ids if isinstance(ids, list) else [ids]) if number is not None]

    def save(self, folder: Path, start: str | None, end: str) -> None:
        """`start` is the token that the tokenizer itself puts before a text, if any."""
        usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": start or end}
        fixed = {"eos_token": end, "clean_up_tokenization_spaces": False}
        write_json(folder / "tokenizer_config.json", usual | self.tokenizer | fixed)
        if self.generation:
            write_json(folder / "generation_config.json", self.generation)
        for place, content in self.templates.items():
            (folder / place).parent.mkdir(exist_ok=True)
            (folder / place).write_bytes(content)


def text_of(token: Any) -> Any:
    """Older files spell a token out with its options."""
    if isinstance(token, list):
        return [text_of(one) for one in token]
    return token.get("content", token) if isinstance(token, dict) else token


def bytes_by_letter() -> dict[str, int]:
    """The library spells printable bytes as themselves, and the rest as the letters from U+0100 on."""
    printable = set(pre_tokenizers.ByteLevel.alphabet())
    spare = map(chr, range(256, 512))
    return {chr(n) if chr(n) in printable else next(spare): n for n in range(256)}


def on_bytes(model: models.BPE, split_words: bool, add_prefix_space: bool = False) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=split_words)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def from_older_layout(words: Path, merges: Path) -> Tokenizer:
    """vocab.json and merges.txt, with the tokens that were added to them."""

    def beside(name: str) -> dict:
        return read_json(words.with_name(name)) if words.with_name(name).exists() else {}

    config = beside("tokenizer_config.json")
    model = models.BPE.from_file(str(words), str(merges))
    tokenizer = on_bytes(model, split_words=True, add_prefix_space=bool(config.get("add_prefix_space")))
    added = {number: {"content": name} for name, number in beside("added_tokens.json").items()}
    added |= {int(number): token for number, token in config.get("added_tokens_decoder", {}).items()}
    for _, token in sorted(added.items()):
        options = {key: token[key] for key in ("lstrip", "rstrip", "single_word", "special") if key in token}
        tokenizer.add_tokens([AddedToken(token["content"], **options)])
    return tokenizer
