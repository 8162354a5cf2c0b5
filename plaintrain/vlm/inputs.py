"""What --model and --ref-model name, and what is saved in their place. Nothing large is loaded here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from plaintrain.caching import FORMAT_VERSION, content_hash, digest
from plaintrain.checkpoints import held_out, resuming, stored_flags
from plaintrain.checkpoints.probes import Probe
from plaintrain.cli import Args
from plaintrain.forks import say_done
from plaintrain.messages import is_first_rank
from plaintrain.parameters import save_model
from plaintrain.ranks import Mesh
from plaintrain.reading import write_json
from plaintrain.sources import Source, fingerprints, read_weights
from plaintrain.tensor_files import Weights, weight_files
from plaintrain.vlm import files, flags, tuning
from plaintrain.vlm.samples import Packs

if TYPE_CHECKING:
    from train_vlm import SmolVLM


class Inputs:
    def __init__(self, args: Args, architecture: Callable[[dict], nn.Module]) -> None:
        self.args = args
        self.source = files.open_source(args)
        flags.choose_defaults(args, self.source)
        adapted_to = stored_flags(self.source.folders[0]).get("seq_len", 0) if self.source.adapter else 0
        self.config = files.stretch_context(self.source.config, max(args.seq_len, adapted_to))  # if past its own
        self.adapter = tuning.choose_adapter(lambda: architecture(self.config), self.source, args)
        self.reference = files.open_reference(self.source, self.adapter, args)

    def probe(self, outputs: Callable, model: SmolVLM, mesh: Mesh) -> Probe:
        return Probe(functools.partial(outputs, model, mesh), model, self.source.folders[0], self.args, mesh)

    def weights(self, checkpoint: Path | None = None) -> Weights:
        """Each is read from disk only when it is asked for."""
        return self.source.weights | read_weights(checkpoint)

    def identity(self, packs: Packs) -> dict:
        """What must be the same when a run is resumed."""
        args = self.args
        checksum = digest([one.hex() for one in packs.samples.facts["checksum"].tolist()])
        identity = resuming.source_identity(self.source, args) | packs.samples.contents
        if args.stage != "sft" and args.training and is_first_rank():
            folders = self.reference.folders if self.reference else []
            weights = [file for folder in folders for file in weight_files(folder)]
            identity["the reference's weights"] = fingerprints.of_weights(weights, args.cache_dir)
        return identity | {
            "the model": digest(self.config),
            "the tokenizer": fingerprints.short(content_hash(Path(str(self.source.file("tokenizer.json"))))),
            "the adapter's settings": fingerprints.of_adapter(self.adapter),
            "--stage": args.stage,
            "--bits": args.bits,
            "--data": f"{len(packs)} rows (checksum {checksum[:8]})",
        }

    @functools.cached_property
    def held(self) -> Source:
        """--model, from where the run keeps it once it has started."""
        return files.open_source(self.args.but(given=[]), is_checked=True)

    def export(self, model: nn.Module, folder: Path) -> None:
        config = files.as_saved(self.config, self.args.tied_head)
        save_model(folder, model, config, self.adapter, frozen=self.held.weights)
        if is_first_rank():
            files.save_processor(folder, self.held, self.args)

    def export_merged(self, model: nn.Module, probe: Probe, script: str) -> None:
        folder = self.args.out_dir
        files.save_merged(folder, model, files.as_saved(self.config, is_tied=False))
        files.save_processor(folder, self.source, self.args)
        ours = {name: getattr(self.args, name) for name in flags.MEDIA_FLAGS.split()}  # more than a processor can say
        notes = {"format_version": FORMAT_VERSION, "probe": probe.record(), **held_out.for_merged(self.args, ours)}
        write_json(folder / "plaintrain.json", notes)
        say_done(folder, script, "--model", str(folder), "--prompt", "Hello")
