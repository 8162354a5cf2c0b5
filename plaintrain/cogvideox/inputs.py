"""What --model, --adapter and --ref-model name, and what is saved in their place. Nothing large is loaded here."""

import functools
import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from plaintrain.caching import FORMAT_VERSION, digest, hub
from plaintrain.caching.extra import pack_extra
from plaintrain.checkpoints import held_out, resuming
from plaintrain.checkpoints.probes import Probe
from plaintrain.cli import Args
from plaintrain.cogvideox import files, flags
from plaintrain.cogvideox.clip_index import Clips
from plaintrain.cogvideox.clips import Clip
from plaintrain.forks import say_done
from plaintrain.lora import rescale, spelled_out
from plaintrain.messages import is_first_rank
from plaintrain.parameters import parameters, saved_buffers, trained, without_paths, write_merged
from plaintrain.reading import read_json, write_json
from plaintrain.sources import fingerprints, name_for_others
from plaintrain.tensor_files import write_tensors


class Inputs:
    def __init__(self, args: Args) -> None:
        self.args = args
        self.pipe = files.open_given_pipeline(args)  # diffusers' word; --adapter is laid over it
        flags.choose_defaults(args, self.pipe)
        self.adapter = files.plan_adapter(self.pipe, args)
        self.reference = files.open_reference(self.pipe, args) if args.prompt is None else None

    def probe(self, outputs: Callable, model: nn.Module, diffusion: Any) -> Probe:
        folder = [*self.pipe.base_files, *self.pipe.addon_files][-1].parent if self.pipe.is_as_trained else None

        @functools.wraps(outputs)
        def as_trained(generator: torch.Generator) -> torch.Tensor:
            rescale(model, 1)
            try:
                return outputs(model, diffusion, generator)
            finally:
                rescale(model, 1 if self.args.training else self.args.lora_scale)

        return Probe(as_trained, model, folder, self.args, diffusion.mesh, is_all_in_model=False)

    def identity(self, clips: Sequence[Clip]) -> dict:
        """What must be the same when a run is resumed."""
        args = self.args
        pipe = self.pipe
        contents = resuming.weights_identity(pipe.base_files, pipe.addon_files, args)
        if args.training and is_first_rank():
            for name, part in {"VAE": "vae", "text encoder": "text_encoder", "tokenizer": "tokenizer"}.items():
                contents[f"the {name}"] = fingerprints.short(fingerprints.of_folder(pipe.root / part, args.cache_dir))
            weights = [*self.reference.base_files, *self.reference.addon_files] if self.reference else []
            contents["the reference's weights"] = fingerprints.of_weights(weights, args.cache_dir)
        if is_first_rank():
            contents |= Clips.of(clips).summary(clips_identity)
        scheduler = read_json(pipe.root / "scheduler/scheduler_config.json")
        return contents | {
            "the model": digest(pipe.stored),
            "the scheduler": {key: value for key, value in scheduler.items() if not key.startswith("_")},
            "the adapter's settings": fingerprints.of_adapter(self.adapter),
            "--training-type": args.training_type,
            "--image-latent-scale": args.image_latent_scale,
            "--train-resolution": args.buckets or args.train_resolution,
            "--stage": args.stage,
            "--bits": args.bits,
        }

    def export(self, model: nn.Module, folder: Path) -> None:
        args = self.args
        file, prefix = files.WEIGHT_FILES[args.training_type]
        is_whole = args.training_type == "sft"
        named = parameters(model) if is_whole else trained(model)
        named |= saved_buffers(model)
        metadata = {}
        if self.adapter:  # without its alpha, diffusers would use it at another strength than it trained at
            adapter = spelled_out(self.adapter, model.get_submodule("transformer"))
            adapter = adapter | {"base_model_name_or_path": name_for_others(self.pipe.name)}
            metadata["lora_adapter_metadata"] = json.dumps(files.prefixed("transformer.", adapter))
        write_tensors(folder / file, files.unprefixed(prefix, named), None, **metadata)
        if is_first_rank():
            self.write_notes(folder, is_whole)

    def export_merged(self, model: nn.Module, probe: Probe, script: str) -> None:
        """As a checkpoint of --training-type sft would be."""
        folder = self.args.out_dir
        file, prefix = files.WEIGHT_FILES["sft"]
        write_merged(folder / file, model, functools.partial(files.unprefixed, prefix))
        outputs = probe.record() if self.args.lora_scale == 1 else None
        self.write_notes(folder, is_whole=True, probe=outputs, **held_out.for_merged(self.args, {}))
        picture = ["--image", "room.jpg"] if self.pipe.config.takes_image else []
        say_done(folder, script, "--model", str(folder), *picture, "--prompt", "A quiet room")

    def write_notes(self, folder: Path, is_whole: bool, **more: Any) -> None:
        args = self.args
        base = self.pipe.origin if is_whole else self.pipe.name
        notes = {"format_version": FORMAT_VERSION, "base": name_for_others(base), "revision": hub.commit_of(base)}
        notes |= {name: getattr(args, name) for name in files.REMEMBERED if args.control or "sampling" not in name}
        if not args.buckets:
            del notes["buckets"]
        if args.merge:  # its weights are whole again
            del notes["bits"]
        write_json(folder / "plaintrain.json", notes | more)
        if is_whole:
            write_json(folder / "config.json", without_paths(self.pipe.stored))


def clips_identity(clips: Sequence[Clip]) -> dict:
    videos = []
    captions = []
    cameras = []
    cuts = []
    extras = []
    for clip in (side for pair in clips for side in pair.sides):
        videos.append(clip.content)
        captions.append(clip.caption)
        cameras.append(camera_checksum(clip))
        cuts.append([clip.content, clip.caption, *clip.other_frames])
        extras += [pack_extra(clip.extra)] if clip.extra else []
    return {
        "the clips' own fields": fingerprints.short(extras),
        "the clips' videos": fingerprints.short(videos),
        "the clips' captions": fingerprints.short(captions),
        "the clips' poses and intrinsics": fingerprints.short(cameras),
        "--data": f"{len(clips)} clips (checksum {digest(cuts)[:8]})",
    }


def camera_checksum(clip: Clip) -> int:
    """Rounded, since another processor's last bits may differ."""
    values = np.concatenate([clip.poses.ravel(), clip.intrinsics])
    return zlib.crc32((values * 1e4).round().astype(np.int64).data)
