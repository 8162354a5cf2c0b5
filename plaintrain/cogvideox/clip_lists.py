"""Lists of video clips, as RealCam-Vid's .npz, as any rows, or as a folder, and the clips that their rows give."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from plaintrain.cli import Args
from plaintrain.cogvideox import clip_folders
from plaintrain.cogvideox.clips import WINDOW, Clip, check_rates
from plaintrain.cogvideox.latent_cache import LatentCache
from plaintrain.cogvideox.pose_files import numbers
from plaintrain.cogvideox.t5 import caption_cutter
from plaintrain.decoding import kind_of
from plaintrain.messages import UserError, progress, warn
from plaintrain.pickles import unpickle
from plaintrain.reading import Skips, is_missing, is_text, media_path
from plaintrain.rows import data_files, group_keys, hub_files, kind_by_name, read_rows, rename_columns, unquoted
from plaintrain.rows.containers import with_files
from plaintrain.shared_flags import skip_limit_of

CAPTION_KEYS = ["long_caption", "caption", "prompt", "short_caption"]
SYNONYMS = {  # what other tools call our fields
    "video_path": ["file_name", "videos", "file", "image", "image_path", "images"],
    "caption": ["text", "captions"],
    "rejected": ["file_rejected", "rejected_video"],
    "chosen": ["chosen_video"],
    "start_time": ["video_start"],
    "end_time": ["video_end"],
}
FILE_KEYS = ["video_path", "video", "pose_file", "chosen", "rejected"]
LARGEST_LIST = 1 << 32  # bytes once unzipped: 100,000 clips of 300 poses take under half of this


def caption_of(row: dict) -> str:
    caption = next((row[key] for key in CAPTION_KEYS if key in row), None)
    if not is_text(caption):
        raise UserError('it needs a "long_caption" that holds text, or --columns caption=FIELD')
    return str(caption)


def video_of(row: dict, root: Path) -> Path:
    name = row.get("video_path", row.get("video"))
    if name is None:
        raise UserError(f'it needs a "video_path", or --columns video=FIELD; its fields are {list(row)[:9]}')
    return media_path(root, name)


def read_npz(path: Path) -> Iterator[tuple[str, dict]]:
    """RealCam-Vid's list: one pickled array of dicts."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(archive.namelist()[0]) as file:
            if np.lib.format.read_magic(file) == (1, 0):
                np.lib.format.read_array_header_1_0(file)
            else:
                np.lib.format.read_array_header_2_0(file)
            if archive.infolist()[0].file_size > LARGEST_LIST:
                raise UserError(f"it unzips to more than {LARGEST_LIST:,} bytes; save the list as JSON lines")
            rows = unpickle(file.read(), "its array").tolist()
    except Exception as error:  # a damaged pickle can raise almost anything
        raise UserError(f"{path} cannot be read as a list of clips: {error}") from error
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise UserError(f"{path} should hold one array of dicts, a dict for each clip")
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def list_files(path: Path, flag: str, args: Args) -> list[Path]:
    path = from_root(path, args)
    files = data_files.expand(path, flag, clip_folders.splits_in)
    if not files and path.is_dir():
        wanted = "clip.mp4 beside clip.txt, prompts.txt and videos.txt, or a metadata.csv of file_name and caption"
        raise UserError(f"{flag} {path} is a folder with no clips in it; it needs {wanted}")
    if not files:
        raise UserError(f"{flag} {path}: there is no such file")
    if data_files.is_on_hub(path):
        listings = [
            file for file in files if not kind_of(file) and kind_by_name(file) not in ("parquet", "arrow", "tar")
        ]
        hub_files.fetch_listed(str(path), ((x.parent, row) for x in listings for _, row in rows_of(x, Skips())))
    if flag == "--data" and args.val_data:
        held_out = from_root(args.val_data, args)
        shared = data_files.held_out_among(files, [path], list_files(held_out, "--val-data", args), [held_out])
        files = [file for file in files if file not in shared]
    if not path.is_dir() and not clip_folders.is_ours(files[0]):
        data_files.warn_of_held_out_files(files, flag)
    return files


def from_root(path: Path, args: Args) -> Path:
    return Path(args.data_root, path) if args.data_root and (args.data_root / path).exists() else path


def rows_of(file: Path, faults: Skips) -> Iterator[tuple[str, dict]]:
    if clip_folders.is_ours(file):
        yield from clip_folders.rows_of(file, faults)
        return
    is_npz = file.suffix.lower() == ".npz" or (not kind_by_name(file) and zipfile.is_zipfile(file))
    for where, row in read_npz(file) if is_npz else read_rows(file, faults):
        if is_npz:
            row = rename_columns(row)
        yield where, in_our_words(row)


def in_our_words(row: dict) -> dict:
    """Without gaps, with a cell's lists as lists, and with the names that other tools give a clip and its text."""
    row = {key: with_files(value) for key, value in row.items() if not is_missing(value)}
    lists = {key: unquoted(row[key]) for key in ("camera_intrinsics", "camera_extrinsics", "videos") if key in row}
    row |= lists
    rivals = {"video_path": ["video"], "caption": CAPTION_KEYS}
    for ours, others in SYNONYMS.items():
        values = [row[key] for key in others if key in row]
        if values and not row.keys() & {ours, *rivals.get(ours, [])}:
            is_list_of_one = isinstance(values[0], list) and len(values[0]) == 1
            row[ours] = values[0][0] if is_list_of_one else values[0]
    return row


# ---- From rows to clips --------------------------------------------------------------------------


def windows_of(where: str, row: dict, read: Callable[..., Clip], args: Args) -> Iterator[Clip]:
    """Up to --windows clips. Past a video's last window, `read_clip` gives that one again."""
    last = None
    for number in range(args.windows):
        place = f"{where}, window {number + 1}" if args.windows > 1 else where
        clip = read(place, row | {WINDOW: number}, args=args)
        if last and clip.frames == last.frames:
            return
        yield (last := clip._replace(window=number))


def read_pair(where: str, row: dict, read: Callable[..., Clip], args: Args) -> Clip:
    """The chosen clip, which holds the rejected one. They share their noise, so they must have one shape."""
    if "rejected" not in row:
        raise UserError('--stage dpo needs a "chosen" and a "rejected" video in it')
    rows = {where: row | ({"video_path": row["chosen"]} if "chosen" in row else {})}
    rows[f"{where}, rejected"] = row | {"video_path": row["rejected"]}
    sides = [read(place, side, args=args) for place, side in rows.items()]
    if sides[0].shape != sides[1].shape:
        shorter = min(sides, key=lambda clip: clip.shape[0])
        in_one_shape = args.but(buckets=[shorter.shape], allow_switch_hw=False)
        sides = [read(place, side, args=in_one_shape) for place, side in rows.items()]
    chosen, rejected = sides
    if args.dpo_weight_alpha:
        chosen = chosen._replace(score=numbers(row.get("score"), "score").mean().item())
        rejected = rejected._replace(score=numbers(row.get("score_rejected"), "score_rejected").mean().item())
    return chosen._replace(rejected=rejected)


def clips_of(where: str, row: dict, root: Path, read_clip: Callable, cache: LatentCache, args: Args) -> list[Clip]:
    def read(where: str, row: dict, args: Args) -> Clip:
        return read_clip(where, row, root, cache, args)

    if args.stage == "dpo":
        return [read_pair(where, row, read, args)]
    if isinstance(row.get("rejected"), str) and kind_of(row["rejected"]):
        raise UserError('it is a preference pair, with a "rejected" video; use --stage dpo')
    return list(windows_of(where, row, read, args))


def all_rows(files: list[Path], faults: Skips, args: Args, watch: Callable) -> Iterator[tuple[str, dict, Path]]:
    """Each with the folder that its paths start from. `watch` is told of every file that matters, before it is read."""
    for file in files:
        watch(file, *(clip_folders.read_from(file) if clip_folders.is_ours(file) else []))
        root = args.data_root or file.parent
        for where, row in rows_of(file, faults):
            for key in row.keys() & FILE_KEYS:
                with suppress(UserError, OSError):  # the row will be named for it
                    watch(media_path(root, row[key]))
            yield where, row, root


def read_list(
    files: list[Path], flag: str, read_clip: Callable[..., Clip], cache: LatentCache, watch: Callable
) -> list[Clip]:
    """A list's usable clips, with their latents in the cache. The ranks share the work."""
    args = cache.args
    mesh = cache.mesh
    faults = Skips(skip_limit_of(flag, args))
    group_by = args.group_by if flag == "--data" and not args.val_data else None
    mine: dict[int, list[Clip]] = {}
    rows = all_rows(files, faults, args, watch)
    for number, (where, row, root) in enumerate(progress(rows, f"reading {flag}")):
        if number % mesh.size == mesh.rank:
            with faults.sample(where):
                group = group_keys(row, group_by)
                mine[number] = [x._replace(group=group) for x in clips_of(where, row, root, read_clip, cache, args)]
        if (number + 1) % mesh.size == 0:
            mesh.sum(0)  # ranks meet after every round, so that none times out
    found = mesh.merge(mine)
    faults.reasons = mesh.merge(faults.reasons)
    total = len(found) + len(faults.reasons)
    faults.check(total)  # before the long work of encoding

    clips = [clip for number in sorted(found) for clip in found[number]]
    singles = [side for clip in clips for side in clip.sides]
    check_rates(singles, cache.pipe.config.rate, args)
    length = cache.pipe.config.max_text_seq_length
    kept_of = caption_cutter(cache.pipe.root / "tokenizer", length)
    if cut := sum(kept_of(clip.caption) != clip.caption for clip in clips):
        warn(f"{cut:,} of {len(clips):,} captions are cut to the model's {length} tokens; --preview shows where")
    stored = {clip.where for clip in cache.fill_clips(singles, faults)}
    faults.report(max(0, total - len(faults.reasons)))
    clips = [clip for clip in clips if all(side.where in stored for side in clip.sides)]
    if not clips:
        raise UserError(f"{flag} {files[0]} holds no usable clips")
    return clips
