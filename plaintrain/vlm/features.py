"""Pictures through SmolVLM's frozen stages, once each: the result is kept in a cache on disk."""

from __future__ import annotations

import functools
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from plaintrain import backends
from plaintrain.caching import clear_partials, content_hash, entry, notes_file
from plaintrain.caching.code import code_of
from plaintrain.cli import Args, unused
from plaintrain.messages import UserError, warn
from plaintrain.ranks import Mesh, RankGroup
from plaintrain.tensor_files import background, read_cached, write_cached
from plaintrain.vlm.samples import Sample
from plaintrain.vlm.tiling import Loaded, Media, cut_tiles, load_for_device, load_tiles

if TYPE_CHECKING:
    from train_vlm import Batch, SmolVLM


class FeatureCache:
    """An entry is named by the file's bytes, the stages' weights and code, and each setting that shapes it."""

    def __init__(self, cache_dir: Path, mesh: Mesh) -> None:
        self.cache_dir = cache_dir
        self.folder = entry(cache_dir, "features").parent
        self.mesh = mesh
        self.enabled = False
        self.started = time.time()

    def enable(self, stages: nn.Module, settings: dict, gigabytes: float) -> None:
        weights = hashlib.sha256()
        for x in *stages.parameters(), *stages.buffers():
            weights.update(x.detach().cpu().flatten().view(torch.uint8).numpy().data)
        mesh = self.mesh
        code = code_of(*map(type, stages.modules()), *map(attributes_of, stages.modules()), load_tiles, load_for_device)
        self.key = (code, weights.hexdigest(), settings, mesh.dtype, mesh.device.type)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.older = mesh.first(self._list_entries)
        self.room = gigabytes * 1e9 - sum(size for _, size, _ in self.older)
        self.enabled = True

    def _list_entries(self) -> list[tuple[float, int, Path]]:
        """(last used, bytes, file), with the least recently used last."""
        clear_partials(self.folder)
        statuses = {file: file.stat() for file in self.folder.glob("*.safetensors")}
        return sorted(((x.st_mtime, x.st_size, file) for file, x in statuses.items()), reverse=True)

    def path(self, media: Media) -> Path:
        contents = [content_hash(file) for file in media.files]
        return entry(self.cache_dir, "features", self.key, contents, media._replace(files=()), suffix=".safetensors")

    def stored(self, media: Media) -> Tensor | None:
        if not self.enabled:
            return None
        try:
            path = self.path(media)
            os.utime(path)  # recently used
            return (read_cached(path) or {}).get("features")
        except (OSError, UserError):  # it will be made
            return None

    def store(self, media: Media, features: Tensor) -> None:
        """Make room by dropping what this run has not used. What it has used comes round again."""
        needed = (features.nbytes + 256) * self.mesh.size  # every rank is filling the same folder
        try:
            while self.room < needed and self.older:
                _, size, file = self.older.pop()
                if not file.exists() or file.stat().st_mtime < self.started:
                    notes_file(file).unlink(missing_ok=True)
                    file.unlink(missing_ok=True)
                    self.room += size
            if self.room >= needed:
                write_cached(self.path(media), features=features)
                self.room -= needed
        except (OSError, UserError) as error:
            warn(f"no more features will be cached in {self.folder} ({error})")
            self.room = 0
            self.older = []


class ImageFeatures(FeatureCache):
    """Turns media into the input of the model's first trained stage: `load`, and then `look`."""

    def __init__(self, model: SmolVLM, args: Args, mesh: Mesh) -> None:
        super().__init__(args.cache_dir, mesh)
        self.model = model
        self.stages = model.stages[: model.frozen_stages]
        self.helpers = mesh.everyone if args.balance_tiles else mesh.team  # they share the work
        self.writer = background.Writer(mesh.device, mesh.pin_memory)
        self.at_once = args.hetero_encoder_mbs_scale
        if len(self.stages) == len(model.stages):
            unused(args, "as tower and connector are frozen", "hetero_encoder_mbs_scale", "hetero_parallel")
            self.at_once = 1
        in_bf16_on_cpu = mesh.device.type == "cpu" and mesh.dtype == torch.bfloat16
        if self.stages and in_bf16_on_cpu and backends.sdpa_wastes_bf16():
            self.stages[0].use_plain_attention()

        tower = model.vision
        self.no_pixels = torch.zeros(0, 3, tower.image_size, tower.image_size, dtype=torch.uint8, device=mesh.device)
        self.nothing: Tensor | None = None

        if self.stages and args.feature_cache_gb and args.prompt is None:
            self.writer.wait_at_exit()
            self.enable(nn.ModuleList(self.stages), vars(tower), args.feature_cache_gb)
        elif args.feature_cache_gb:
            unused(args, "with --prompt, or while the tower trains", "feature_cache_gb")

    # In a loader thread.

    @property
    def resizes_on_device(self) -> bool:
        return self.mesh.device.type != "cpu"

    def load(self, media: Media) -> Loaded:
        """Stored features or, failing that, pixels."""
        features = self.stored(media)
        if features is not None:
            return features
        return load_for_device(media) if self.resizes_on_device else load_tiles(media)

    def load_all(self, samples: Sequence[Sample]) -> list[tuple[Media, Loaded]]:
        load = functools.cache(self.load)
        return [(media, load(media)) for sample in samples for media in sample.media]

    # In the main thread.

    def look_at_all(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """`look` at each. With --hetero-encoder-mbs-scale, the trained stages take several at once."""
        for start in range(0, len(batches), self.at_once):
            some = [self.look(batch) for batch in batches[start : start + self.at_once]]
            if len(some) > 1:
                tiles: list[Any] = [batch.tiles for batch in some]
                with self.mesh.autocast():
                    seen = self.model.see(torch.cat(tiles), self.helpers)
                parts = backward_once(seen, [len(x) for x in tiles])
                some = [batch._replace(features=x) for batch, x in zip(some, parts, strict=True)]
            yield from some

    def look(self, batch: Batch, alone: bool = False) -> Batch:
        """Put the batch on the device, with `tiles` ready. Unless `alone`, every rank must call."""
        team = self.mesh.alone if alone else self.mesh.team
        helpers = self.mesh.alone if alone else self.helpers
        distinct = list(dict(batch.loaded).items())  # what comes many times is looked at once
        if len(distinct) < len(batch.loaded):
            batch = batch._replace(tile_order=tile_order([media for media, _ in batch.loaded]))
        if team.size > 1:
            batch = batch.shard(self.mesh)
        start = len(distinct) * team.me // team.size
        stop = len(distinct) * (team.me + 1) // team.size
        tiles = self.features(dict(distinct[start:stop]), helpers)
        return self.mesh.put(batch._replace(tiles=tiles, helpers=helpers, loaded=()))

    def features(self, loaded: dict[Media, Loaded], helpers: RankGroup) -> Tensor:
        """All of these end to end, with the frozen stages run on those that are still pixels."""
        ready = {media: self.upload(media, x) for media, x in loaded.items()}
        new = {media: x for media, x in ready.items() if x.dtype == torch.uint8}
        if self.stages and (new or helpers.size > 1):
            pixels = torch.cat([self.no_pixels, *new.values()])
            made = helpers.spread(self.run_frozen, pixels).split([media.tiles for media in new])
            for media, x in zip(new, made, strict=True):
                ready[media] = x
                if self.enabled:
                    self.writer.store(media, x, functools.partial(self.store, media))
        if self.nothing is None:  # a batch with no pictures still needs the right shape, which a fork may change
            example = next(iter(ready.values())) if ready else self.see_a_blank()
            self.nothing = example[:0].clone()
        return torch.cat([self.nothing, *ready.values()])

    def see_a_blank(self) -> Tensor:
        with torch.compiler.set_stance("force_eager"):
            return self.run_frozen(self.no_pixels.new_zeros(1, *self.no_pixels.shape[1:]))

    def upload(self, media: Media, x: Loaded) -> Tensor:
        """Features or tiles, on the device."""
        if isinstance(x, list) or x.dtype == torch.uint8:  # a step may have made its features since
            features = self.writer.unwritten.get(media)
            if features is None:
                features = self.stored(media)
            if features is not None:
                return self.mesh.move(features)
        if isinstance(x, list):
            return cut_tiles(media, map(self.mesh.move, x))
        return self.mesh.move(x)

    def run_frozen(self, tiles: Tensor) -> Tensor:
        stages = nn.Sequential(*self.stages).eval()
        at_once = 1 if tiles.is_cpu else 32  # which bounds the memory
        with torch.no_grad(), self.mesh.autocast():
            return torch.cat([stages(part) for part in tiles.split(at_once)])


def attributes_of(module: nn.Module) -> dict:
    """Those that its constructor or a fork has set, and not torch, the compiler or the loader of its weights."""
    others = {*vars(nn.Module()), "forward", "as_written"}
    return {name: value for name, value in vars(module).items() if name not in others}


def tile_order(all_media: list[Media]) -> Tensor:
    """Where each of their tiles is, among those of the distinct ones."""
    starts = {}
    count = 0
    order: list[int] = []
    for media in all_media:
        if media not in starts:
            starts[media] = count
            count += media.tiles
        order += range(starts[media], starts[media] + media.tiles)
    return torch.tensor(order)


def backward_once(x: Tensor, sizes: list[int]) -> list[Tensor]:
    """Cut x up for separate backward passes. Only the last goes on through x, with all gradients."""
    collector = x.detach().requires_grad_()
    x.register_hook(lambda grad: grad + collector.grad)
    return [*collector.split(sizes)[:-1], x.split(sizes)[-1]]
