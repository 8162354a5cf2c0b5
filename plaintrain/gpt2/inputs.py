"""What --model, --tokenizer and --data name. Nothing large is loaded here."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plaintrain.checkpoints import resumed_checkpoint, resumed_state, resuming
from plaintrain.checkpoints.probes import Probe
from plaintrain.checkpoints.resuming import as_stored
from plaintrain.cli import Args, as_flag
from plaintrain.context import context
from plaintrain.gpt2 import corpus, flags, vocabularies
from plaintrain.gpt2 import files as model_files
from plaintrain.gpt2.token_cache import TokenCache
from plaintrain.gpt2.token_streams import Stream
from plaintrain.gpt2.vocabularies import Vocabulary
from plaintrain.messages import UserError, is_first_rank, warn
from plaintrain.parameters import save_model
from plaintrain.ranks import Mesh
from plaintrain.sources import Source, adapter_config, fingerprints, open_model, read_weights
from plaintrain.tensor_files import Weights

if TYPE_CHECKING:
    from train_gpt2 import Config, LanguageModel


class Inputs:
    def __init__(self, args: Args, presets: Collection[str], documents: Callable) -> None:
        self.args = args
        context.as_text = args.dataset == "text"
        resumed = resumed_checkpoint(args)
        if resumed and model_files.changes_head(resumed):
            advice = f"Give it as --model {resumed}, with another --out-dir: it opens merged, and trains on from there"
            raise UserError(f"--resume: this run's adapter changes the tied head too, as none does now. {advice}")
        self.files, self.val_files, nanogpt_meta = corpus.choose_files(args)
        self.source = model_files.open_unless_preset(args, presets)
        if self.source:
            flags.remember(args, self.source.folders[0])
        self.vocabulary = self.choose_vocabulary(TokenCache(args, documents), nanogpt_meta, resumed)
        self.config_fields = model_files.config_fields(self.source.config, args.model) if self.source else {}
        if self.source and self.source.adapter:  # which has no config.json of its own
            self.config_fields |= model_files.own_fields(self.source.folders[0])
        self.adapter = None
        base, stored = (self.source.name, self.source.adapter) if self.source else (None, None)
        if not (self.source and model_files.changes_head(self.source.folders[0])):  # which has opened merged
            targets = model_files.LORA_TARGETS[self.config_fields.get("arch", args.arch)]
            self.adapter = adapter_config(args, base, stored, targets)

    def choose_vocabulary(self, reader: TokenCache, meta: Path | None, resumed: Path | None) -> Vocabulary:
        """As --tokenizer says; else the model's own; else that of nanoGPT's `meta`; else GPT-2's."""
        args = self.args
        kept = None
        with suppress(UserError):  # the checkpoint may be damaged, which the run finds out
            kept = vocabularies.stored_vocabulary(str(resumed)) if resumed else None
        if own := self.source and vocabularies.own_vocabulary(self.source, args.tokenizer, kept):
            return own
        if meta and args.tokenizer in (None, "char"):
            return vocabularies.nanogpt_vocabulary(meta)
        if args.training and not (args.tokenizer or self.files or self.val_files):
            return vocabularies.made_up_vocabulary()
        name = args.tokenizer or ("byte" if corpus.is_demo(args) and not self.source else "gpt2")
        size = vocabularies.bpe_size(name)
        if name == "byte":
            return vocabularies.byte_vocabulary()
        if kept and (size or name == "char") and resumed_state(args)["flags"]["tokenizer"] == name:  # learnt once
            return kept
        if name == "char":  # they must cover the held-out text too. A BPE covers any, and should not learn from it.
            return reader.characters(self.files + self.val_files)
        if size:
            return reader.bpe(self.files, size)
        vocabulary = vocabularies.stored_vocabulary("openai-community/gpt2" if name == "gpt2" else name, kept)
        first_file = [*self.files, *self.val_files][:1]
        if vocabulary.end_is_new and any(corpus.is_tokens(file, args.dataset) for file in first_file):
            problem = f"--tokenizer {name} names no end token. The data cannot hold the new {vocabulary.end}"
            warn(f'{problem}, so samples will not stop; give "eos_token" in a tokenizer_config.json beside it')
        return vocabulary

    def stored_config(self, kind: type[Config], from_flags: Callable[[Args], Config]) -> Config:
        """That of --model. A typed flag may fill in a field that it lacks, but not change one that it has."""
        args = self.args.but(model="gpt2")
        fields = {field.name: field for field in dataclasses.fields(kind)}
        stored = dict(self.config_fields)
        if others := sorted(set(stored) - set(fields)):
            problem = f"--model {self.args.model} was made by a script whose Config has {', '.join(others)}"
            raise UserError(f"{problem}, and this one's does not. Its run has that script in source/")
        typed = dataclasses.asdict(from_flags(args))
        for flag in sorted(set(args.defaults) - {"model", "seq_len", "dropout", "eps"}):  # --eps is the optimizer's
            untyped = dataclasses.asdict(from_flags(args.but(**{flag: args.defaults[flag]})))
            for name in [flag] if flag in fields else [name for name in fields if typed[name] != untyped[name]]:
                if as_stored(stored.setdefault(name, typed[name])) != as_stored(typed[name]):
                    problem = f"{as_flag(flag)} would make {name} {typed[name]}, but --model has {stored[name]}"
                    raise UserError(f"{problem}, and a loaded model keeps its own; leave the flag out")
        # JSON has only lists.
        tuples: dict = {name: tuple(x) for name, x in stored.items() if isinstance(typed[name], tuple)}
        return kind(**stored | tuples)

    def probe(self, outputs: Callable, model: LanguageModel, mesh: Mesh) -> Probe:
        folder = self.source.folders[0] if self.source else None
        return Probe(functools.partial(outputs, model, self.args, mesh), model, folder, self.args, mesh)

    def describe(self, config: Config) -> str:
        name = self.args.model
        line = f"model:  {name} ({config.arch}), {config.n_layer} layers of width {config.n_embd}"
        trained = name if name in ("gpt2-medium", "gpt2-large", "gpt2-xl") else "gpt2"
        origin = f"\n        from random weights; OpenAI's trained model is --model openai-community/{trained}"
        return line if self.source or resumed_checkpoint(self.args) else line + origin

    def open_task(self, documents: Callable, config: Config) -> Any:
        args = self.args
        if not args.eval_task:
            return None
        from plaintrain.gpt2.benchmarks import open_task

        files = corpus.find_files(args.eval_data, "--eval-data", "text") if args.eval_data else self.val_files
        return open_task(args, files, self.vocabulary, documents, config.vocab_size)

    def weights(self, checkpoint: Path | None = None) -> Weights:
        """Each is read from disk only when it is asked for."""
        return (self.source.weights if self.source else {}) | read_weights(checkpoint)

    def identity(self, config: Config, train: Stream) -> dict:
        """What must be the same when a run is resumed."""
        args = self.args
        return resuming.source_identity(self.source, args) | {
            "the tokenizer": fingerprints.short(self.vocabulary.tokenizer.get_vocab()),  # its JSON differs by version
            "the model": vars(config),
            "the adapter's settings": fingerprints.of_adapter(self.adapter),
            "--data": train.size > 1 and train.fingerprint(),
            "--seq-len": args.seq_len,
            "--stride": args.stride or args.seq_len,
        }

    @functools.cached_property
    def held(self) -> Source:
        """--model, from where the run keeps it once it has started."""
        return open_model(self.args.model, base=self.args.load_base_model)

    def export(self, model: LanguageModel, mesh: Mesh, folder: Path) -> None:
        vocabulary = self.vocabulary
        end = vocabulary.end_of_text if vocabulary.end_of_text < model.config.vocab_size else None
        config = model_files.config_to_hf(model.config, end)
        if vocabulary.prefix:
            config["bos_token_id"] = vocabulary.prefix[0]
        config |= vocabulary.settings.token_ids
        frozen = model_files.under_our_names(self.held.weights) if self.adapter else {}
        save_model(folder, model, config, self.adapter, frozen, mesh)
        if is_first_rank():
            vocabulary.save(folder)

    def first_word(self, train: Stream) -> str:
        """A prompt that the tokenizer is sure to know."""
        word = re.search(r"\w+", self.vocabulary.tokenizer.decode(train.read(0, 64).tolist()))
        return word[0] if word else ""
