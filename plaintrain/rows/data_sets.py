"""A downloaded data set's folder: which of its files only describe it, and which hold each split."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from plaintrain import rows
from plaintrain.decoding import kind_of
from plaintrain.messages import UserError
from plaintrain.reading import Skips
from plaintrain.rows import cards, data_files
from plaintrain.rows.data_files import Splits

PAPERWORK = re.compile(
    r"(readme([-_][a-z]+)?|licen[cs]e|citation|changelog|md5sums|sha\d*sums)([-_][a-z]{2,6})?(\.(md|txt|rst|cff|bib))?"
    r"|.*\.ya?ml|(dataset_infos?|dataset_dict|croissant)\.json|cache-\w+\.arrow|\d{5}_stats\.json",
    re.IGNORECASE,
)
METADATA = [f"metadata.{ending}" for ending in ("csv", "jsonl", "parquet", "tsv")]


def files_below(folder: Path, stop_at: Sequence[str] = ()) -> list[Path]:
    """In name order, each once, less hidden ones and our own output. Links are followed.

    A file in `stop_at` stands for its whole folder, which is not listed.
    """
    seen = set(folder.resolve().parents)  # so that a link back up ends there

    def walk(folder: Path) -> Iterator[Path]:
        seen.add(folder.resolve())
        standing_for_all = [folder / name for name in stop_at if (folder / name).is_file()]
        for path in standing_for_all[:1] or sorted(folder.glob("[!.]*"), key=lambda path: path.name):
            if path.is_file():
                yield path
            elif not path.exists():
                raise UserError(f"{path} is a link that leads nowhere; is its disk mounted?")
            elif path.is_dir() and path.resolve() not in seen and not data_files.is_our_output(path):
                yield from walk(path)

    return data_files.each_once(walk(folder))


def is_paperwork(path: Path) -> bool:
    is_saved_state = path.name == "state.json" and any(path.parent.glob("*.arrow"))  # of `save_to_disk`
    return is_saved_state or bool(PAPERWORK.fullmatch(path.name))


def has_card(folder: Path) -> bool:
    """Whether its README opens with the YAML that the hub gives a data set."""
    keys = {"dataset_info", "configs", "task_categories", "size_categories", "pretty_name", "license"}
    return bool(keys & cards.card_of(folder).keys())


def row_splits(folder: Path) -> Splits:
    """Where a metadata file lists the pictures, other tables are only notes on them."""
    files = [file for file in files_below(folder, METADATA) if rows.kind_by_name(file) and not is_paperwork(file)]
    listings = [file for file in files if file.name.lower().startswith("metadata.")]
    for listing in listings:
        check_one_split(listing)
    shards = [file for file in files if rows.kind_by_name(file) == "tar"]
    beside_shards = {shard.with_suffix(".parquet") for shard in shards}  # img2dataset's copy of a shard's JSON
    return cards.by_name(folder, listings or [file for file in files if file not in beside_shards])


def check_one_split(listing: Path) -> None:
    """A file is trained on or held out whole, so it must not list both train/ and test/."""
    places = [listing.parent, *(listing.parent / name for name in ("data", "images", "videos"))]
    if sum((place / name).is_dir() for place in places for name in cards.SPLITS) < 2:  # which spares most a reading
        return
    values = (value for _, row in rows.read_rows(listing, Skips()) for value in row.values())
    paths = (re.split(r"[/\\]", value) for value in values if isinstance(value, str) and kind_of(value))
    folders = {part for parts in paths for part in parts if part in cards.SPLITS}
    if len({cards.SPLITS[name] for name in folders}) > 1:
        advice = f"give each its own {listing.name} or, to take them as one, name that file and not its folder"
        raise UserError(f"{listing} lists the files of {' and '.join(sorted(folders))} together; {advice}")
