"""Latents and text embeddings on disk, named by their content, their encoder's weights and code, and the settings."""

import itertools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plaintrain.caching import digest, entry, is_there
from plaintrain.caching.code import code_of, names_used
from plaintrain.caching.extra import pack_extra
from plaintrain.cli import Args
from plaintrain.cogvideox.clips import Clip, Crop, probe_video
from plaintrain.cogvideox.files import Pipeline
from plaintrain.cogvideox.frozen import load_t5, load_vae
from plaintrain.cogvideox.t5 import T5, text_tokenizer
from plaintrain.cogvideox.vae import Codec
from plaintrain.decoding import is_still, read_frames, read_picture
from plaintrain.messages import UserError
from plaintrain.order import my_share, prefetch
from plaintrain.ranks import Mesh
from plaintrain.reading import Skips
from plaintrain.sources import fingerprints
from plaintrain.tensor_files import read_cached, write_cached


class LatentCache:
    """The base of train_cogvideox.py's `Cache`, which says how pixels become a latent."""

    encode: Callable[..., Tensor]  # (the VAE's encoder, pixels, clip) -> latent

    def __init__(self, pipe: Pipeline, args: Args, mesh: Mesh) -> None:
        self.pipe = pipe
        self.args = args
        self.mesh = mesh
        self.mending = threading.Lock()
        self.probe_code = code_of(probe_video)
        if args.preview:  # which encodes nothing
            return
        makers = self.store, self.pixels, Crop, Codec, load_vae.__code__  # and not all that loads weights
        self.names = names_used(*makers) - {"device"}
        self.fields = sorted({"caption", "poses", "intrinsics"} & set(names_used(self.encode)))  # if a fork reads them
        self.vae_key = mesh.first(lambda: self._key([code_of(*makers), args.among(self.names)], "vae"))
        text_code = code_of(T5, text_tokenizer, load_t5.__code__)
        self.t5_key = mesh.first(lambda: self._key(text_code, "text_encoder", "tokenizer"))

    def _key(self, code: object, *parts: str) -> str:
        contents = [fingerprints.of_folder(self.pipe.root / part, self.args.cache_dir) for part in parts]
        return digest(code, self.mesh.dtype, contents)

    def video_facts(self, video: Path) -> dict:
        """Its `frames`, `size` and `content`, and the `rate` of a video."""
        return fingerprints.file_facts(video, lambda: probe_video(video), self.args.cache_dir, self.probe_code)

    def clip_path(self, clip: Clip) -> Path:
        fields = {name: getattr(clip, name) for name in self.fields} | (clip.extra or {})
        own_fields = {name: pack_extra(x) for name, x in fields.items() if name in self.names}
        cut = [clip.crop, clip.other_frames or len(clip.poses), self.args.enable_tiling, own_fields]
        return entry(self.args.cache_dir, "latents", self.vae_key, clip.content, cut, suffix=".safetensors")

    def text_path(self, text: str) -> Path:
        length = self.pipe.config.max_text_seq_length
        return entry(self.args.cache_dir, "texts", self.t5_key, text, length, suffix=".safetensors")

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
                if not is_there(path):
                    make()
            tensors = read_cached(path)
        if tensors is None:
            raise UserError(f"{path} does not read back as it was written; name another --cache-dir")
        return tensors

    def pixels(self, clip: Clip) -> Tensor:
        """(3, F, H, W) in 8 bits."""
        if len(clip.poses) == 1 and is_still(clip.video):
            return clip.crop.pixels(read_picture(clip.video))[:, None]
        frames = read_frames(clip.video, clip.frames or range(len(clip.poses)))
        return torch.stack([clip.crop.pixels(frame) for frame in frames], dim=1)

    def store(self, clip: Clip, pixels: Tensor, vae: Callable) -> None:
        latent = self.encode(vae, pixels, clip).to(self.mesh.dtype)
        write_cached(self.clip_path(clip), latent=latent, image=pixels[:, 0])

    def missing(self, items: Sequence[Any], path: Callable[[Any], Path]) -> list:
        """One item for each entry that is not there."""

        def look() -> list:
            by_path = {path(item): item for item in items}
            return [item for file, item in by_path.items() if not is_there(file)]

        return self.mesh.first(look)

    def fill_clips(self, clips: list[Clip], faults: Skips) -> list[Clip]:
        """Encode the clips that the cache lacks. Returns those that could be decoded, and notes the others."""
        todo = self.missing(clips, self.clip_path)
        if not todo:
            return clips
        vae = load_vae("encoder", self.pipe, self.args, self.mesh)

        def decode(clip: Clip) -> tuple[Clip, Tensor | None]:
            with faults.sample(clip.where):
                return clip, self.pixels(clip)
            return clip, None

        mine = my_share(todo, "encoding clips", self.mesh)
        for clip, pixels in prefetch(decode, mine, self.args.num_workers):
            if pixels is not None:
                self.store(clip, pixels, vae)
        faults.reasons = self.mesh.merge(faults.reasons)
        is_stored = [is_there(self.clip_path(clip)) for clip in clips]
        if len(set(self.mesh.gather(sum(is_stored)))) > 1:
            raise UserError("the ranks see different files in --cache-dir; name a folder that all machines share")
        return list(itertools.compress(clips, is_stored))

    def fill_texts(self, texts: list[str]) -> None:
        todo = self.missing(texts, self.text_path)
        if todo:
            embed = load_t5(self.pipe, self.mesh)
            for text in my_share(todo, "encoding captions", self.mesh):
                write_cached(self.text_path(text), text=embed(text))
