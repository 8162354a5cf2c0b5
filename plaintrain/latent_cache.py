"""Latents and text embeddings on disk, named by their content, their encoder and the settings."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from plaintrain import misreads
from plaintrain.caching import FORMAT_VERSION, atomic, content_hash, digest, stamp
from plaintrain.cli import Args
from plaintrain.clip_lists import Clip, probe_video
from plaintrain.cogvideox_files import Pipeline
from plaintrain.decoding import read_frames
from plaintrain.frozen import load_t5, load_vae
from plaintrain.messages import UserError
from plaintrain.order import my_share, prefetch
from plaintrain.reading import Skips, read_json, write_json
from plaintrain.tensor_files import read_tensors, write_cached

if TYPE_CHECKING:
    from dist import Mesh


class LatentCache:
    """The base of train_cogvideox.py's `Cache`, which says how pixels become a latent."""

    encode: Callable[..., Tensor]  # (the VAE's encoder, pixels, clip) -> latent

    def __init__(self, pipe: Pipeline, args: Args, mesh: Mesh) -> None:
        self.pipe = pipe
        self.args = args
        self.mesh = mesh
        # Which clips a run holds depends on which could be read, so the first release's runs keep its reader.
        self.is_old_run = misreads.is_old_run(args)
        self.vae_key = mesh.first(lambda: self._key("vae"))
        self.t5_key = mesh.first(lambda: self._key("text_encoder", "tokenizer"))

    def _key(self, *parts: str) -> str:
        files = sorted(file for part in parts for file in (self.pipe.root / part).glob("*"))
        contents = [self.facts(file, dict)["content"] for file in files if file.is_file()]
        return digest(FORMAT_VERSION, self.mesh.dtype, contents)

    def facts(self, file: Path, probe: Callable[[], dict]) -> dict:
        """A file's hash and what `probe` finds, kept until it changes: hashing a data set is slow."""
        if not file.is_file():
            raise UserError(f"{file}: there is no such file")
        folder = self.args.cache_dir / "files"
        old_path = folder / f"{digest(stamp(file))}.json"  # the first release's: its hash is still good
        path = old_path if self.is_old_run else folder / f"{digest(stamp(file), misreads.REREAD)}.json"
        if not path.exists():
            facts = probe()
            facts["content"] = read_json(old_path)["content"] if old_path.exists() else content_hash(file)
            facts["format_version"] = FORMAT_VERSION
            with atomic(path) as partial:
                write_json(partial, facts)
        return read_json(path)

    def video_facts(self, video: Path) -> dict:
        """Its `frames`, `size` and `content`."""
        probe = misreads.probe_video if self.is_old_run else probe_video
        return self.facts(video, lambda: probe(video))

    def was_misread(self, video: Path, content: str) -> bool:
        """Whether the first release made other pixels of the frames that train."""
        return misreads.clip_differs(video, content, self.args.train_resolution[0], self.args.cache_dir)

    def clip_path(self, clip: Clip) -> Path:
        frames = self.args.train_resolution[0]
        parts = [self.vae_key, clip.content, clip.crop, frames, self.args.enable_tiling]
        was_misread = clip.was_misread
        if was_misread is None:
            was_misread = self.was_misread(clip.video, clip.content)
        if was_misread and not self.is_old_run:
            parts.append(misreads.REREAD)
        return self.args.cache_dir / "latents" / f"{digest(*parts)}.safetensors"

    def text_path(self, text: str) -> Path:
        key = digest(self.t5_key, text, self.pipe.config.max_text_seq_length)
        return self.args.cache_dir / "texts" / f"{key}.safetensors"

    def stored(self, clip: Clip) -> dict[str, Tensor]:
        """Its `latent`, and its first frame as `image`."""
        return {name: read() for name, read in read_tensors(self.clip_path(clip)).items()}

    def text(self, text: str) -> Tensor:
        return read_tensors(self.text_path(text))["text"]()

    def missing(self, items: Sequence[Any], path: Callable[[Any], Path]) -> list:
        """One item for each entry that is not there."""

        def look() -> list:
            by_path = {path(item): item for item in items}
            return [item for entry, item in by_path.items() if not entry.exists()]

        return self.mesh.first(look)

    def fill_clips(self, clips: list[Clip]) -> list[Clip]:
        """Encode the clips that the cache lacks. Returns those that could be decoded."""
        for clip in clips:
            if self.is_old_run and clip.was_misread:
                misreads.warn_of(clip.video)
        todo = self.missing(clips, self.clip_path)
        if not todo:
            return clips
        vae = load_vae("encoder", self.pipe, self.args, self.mesh)
        faults = Skips(self.args.skip_limit)
        read = misreads.read_frames if self.is_old_run else read_frames

        def decode(clip: Clip) -> tuple[Clip, Tensor | None]:
            with faults.sample(clip.where):
                frames = read(clip.video, range(self.args.train_resolution[0]))
                return clip, torch.stack([clip.crop.pixels(frame) for frame in frames], dim=1)
            return clip, None

        mine = my_share(todo, "encoding clips", self.mesh)
        for clip, pixels in prefetch(decode, mine, self.args.num_workers):
            if pixels is not None:
                latent = self.encode(vae, pixels, clip).to(self.mesh.dtype)
                write_cached(self.clip_path(clip), latent=latent, image=pixels[:, 0])
        faults.share(self.mesh).report(len(clips) - len(faults.reasons))
        is_stored = [self.clip_path(clip).exists() for clip in clips]
        if len(set(self.mesh.gather(sum(is_stored)))) > 1:
            raise UserError("the ranks see different files in --cache-dir; name a folder that all machines share")
        return list(itertools.compress(clips, is_stored))

    def fill_texts(self, texts: list[str]) -> None:
        todo = self.missing(texts, self.text_path)
        if todo:
            embed = load_t5(self.pipe, self.mesh)
            for text in my_share(todo, "encoding captions", self.mesh):
                write_cached(self.text_path(text), text=embed(text))
