"""Latents and text embeddings on disk, named by their content, their encoder and the settings."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from plaintrain import fingerprints, misreads
from plaintrain.caching import FORMAT_VERSION, clear_partials, digest
from plaintrain.cli import Args
from plaintrain.clips import Clip, probe_video
from plaintrain.cogvideox_files import Pipeline
from plaintrain.decoding import is_still, read_frames, read_picture, video_length
from plaintrain.frozen import load_t5, load_vae
from plaintrain.messages import UserError
from plaintrain.order import my_share, prefetch
from plaintrain.reading import Skips
from plaintrain.tensor_files import read_cached, write_cached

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
        self.mending = threading.Lock()
        self.vae_key = mesh.first(lambda: self._key("vae"))
        self.t5_key = mesh.first(lambda: self._key("text_encoder", "tokenizer"))

    def _key(self, *parts: str) -> str:
        folders = [self.pipe.root / part for part in sorted(parts)]
        contents = [content for folder in folders for content in fingerprints.of_folder(folder, self.args.cache_dir)]
        return digest(FORMAT_VERSION, self.mesh.dtype, contents)

    def facts(self, file: Path, probe: Callable[[], dict]) -> dict:
        """A file's hash and what `probe` finds."""
        version = [] if self.is_old_run else [misreads.REREAD]
        return fingerprints.file_facts(file, probe, self.args.cache_dir, *version)

    def video_facts(self, video: Path) -> dict:
        """Its `frames`, `size` and `content`, and the `rate` of a video."""
        if self.is_old_run:
            return self.facts(video, lambda: misreads.probe_video(video))
        facts = self.facts(video, lambda: probe_video(video))
        if facts["frames"] > 1 and "rate" not in facts:
            facts["rate"] = video_length(video)[1]
        return facts

    def was_misread(self, video: Path, content: str, frames: Sequence[int] | None = None) -> bool:
        """Whether the first release made other pixels of the frames that train. It took only the first 9 or more."""
        frames = frames or range(self.args.train_resolution[0])
        if len(frames) == 1 or list(frames) != list(range(len(frames))):
            return False
        return misreads.clip_differs(video, content, len(frames), self.args.cache_dir)

    def clip_path(self, clip: Clip) -> Path:
        frames = clip.other_frames or len(clip.poses)
        parts = [self.vae_key, clip.content, clip.crop, frames, self.args.enable_tiling]
        was_misread = clip.was_misread
        if was_misread is None:
            was_misread = self.was_misread(clip.video, clip.content, clip.frames)
        if was_misread and not self.is_old_run:
            parts.append(misreads.REREAD)
        return self.args.cache_dir / "latents" / f"{digest(*parts)}.safetensors"

    def text_path(self, text: str) -> Path:
        key = digest(self.t5_key, text, self.pipe.config.max_text_seq_length)
        return self.args.cache_dir / "texts" / f"{key}.safetensors"

    def stored(self, clip: Clip) -> dict[str, Tensor]:
        """Its `latent`, and its first frame as `image`."""

        def make() -> None:
            self.store(clip, self.pixels(clip), load_vae("encoder", self.pipe, self.args, self.mesh))

        return self.read_or_make(self.clip_path(clip), make)

    def text(self, text: str) -> Tensor:
        path = self.text_path(text)
        return self.read_or_make(path, lambda: write_cached(path, text=load_t5(self.pipe, self.mesh)(text)))["text"]

    def read_or_make(self, path: Path, make: Callable[[], None]) -> dict[str, Tensor]:
        """An entry is checked whenever it is read. One that is damaged or gone is made again on the spot."""
        tensors = read_cached(path)
        if tensors is None:
            with self.mending:  # so that one encoder at most is loaded beside the model
                if not path.exists():
                    make()
            tensors = read_cached(path)
        if tensors is None:
            raise UserError(f"{path} does not read back as it was written; name another --cache-dir")
        return tensors

    def pixels(self, clip: Clip) -> Tensor:
        """(3, F, H, W) in 8 bits."""
        read = misreads.read_frames if self.is_old_run else read_frames
        if len(clip.poses) == 1 and is_still(clip.video):
            return clip.crop.pixels(read_picture(clip.video))[:, None]
        frames = read(clip.video, clip.frames or range(len(clip.poses)))
        return torch.stack([clip.crop.pixels(frame) for frame in frames], dim=1)

    def store(self, clip: Clip, pixels: Tensor, vae: Callable) -> None:
        latent = self.encode(vae, pixels, clip).to(self.mesh.dtype)
        write_cached(self.clip_path(clip), latent=latent, image=pixels[:, 0])

    def missing(self, items: Sequence[Any], path: Callable[[Any], Path]) -> list:
        """One item for each entry that is not there."""

        def look() -> list:
            by_path = {path(item): item for item in items}
            for folder in {entry.parent for entry in by_path}:
                clear_partials(folder)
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

        def decode(clip: Clip) -> tuple[Clip, Tensor | None]:
            with faults.sample(clip.where):
                return clip, self.pixels(clip)
            return clip, None

        mine = my_share(todo, "encoding clips", self.mesh)
        for clip, pixels in prefetch(decode, mine, self.args.num_workers):
            if pixels is not None:
                self.store(clip, pixels, vae)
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
