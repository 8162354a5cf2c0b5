"""The one reader of rows: every container gives the plain file's rows and losses, and what is unclear is named."""

import csv
import errno
import gzip
import io
import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, ipc, parquet
from xopen import xopen

import train_cogvideox as cog
import train_gpt2
import train_vlm
from plaintrain import reading, rows
from plaintrain.context import context
from plaintrain.decoding import decoding
from plaintrain.messages import UserError
from plaintrain.reading import Skips
from plaintrain.rows import check_columns
from plaintrain.rows.json_rows import list_items
from plaintrain.shared_flags import set_context
from plaintrain.vlm.subsets import row_files

from helpers import ROOT, assert_same_run, clip_row, metric, refusal, run_ranks, slow, words, write_rows

# ---- Writing each container with its own library ---------------------------------------------------------------------


def table_of(listed):
    names = dict.fromkeys(name for row in listed for name in row)
    return pa.table({name: [row.get(name) for row in listed] for name in names})


def write_spreadsheet(path, listed, separator=","):
    table = table_of(listed)
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(table.column_names)
        for row in table.to_pylist():
            writer.writerow([json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()])


def write_stream(path, listed):
    table = table_of(listed)
    with ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def write_webdataset(path, listed):
    members = []
    for number, row in enumerate(listed):
        inside = {name: cell for name, cell in row.items() if isinstance(cell, dict) and "bytes" in cell}
        members += [(f"{number:04}{Path(cell['path']).suffix}", cell["bytes"]) for cell in inside.values()]
        members += [(f"{number:04}.json", json.dumps({k: v for k, v in row.items() if k not in inside}).encode())]
    write_tar(path, members)


WRITERS = {
    "jsonl": write_rows,
    "jl": write_rows,
    "jsonl.txt": write_rows,
    "json": lambda path, listed: path.write_text(json.dumps(listed, indent=1)),
    "csv": write_spreadsheet,
    "tsv": lambda path, listed: write_spreadsheet(path, listed, "\t"),
    "parquet": lambda path, listed: parquet.write_table(table_of(listed), path, row_group_size=2),
    "arrow": write_stream,
    "feather": lambda path, listed: feather.write_feather(table_of(listed), str(path)),
    "tar": write_webdataset,
}
HOLD_BYTES = ("parquet", "arrow", "feather", "tar")
PACKINGS = ["", "gz", "zst", "xz", "bz2"]


def store(stem, listed, kind, packing=""):
    stem.parent.mkdir(parents=True, exist_ok=True)
    path = stem.with_name(f"{stem.name}.{kind}")
    WRITERS[kind](path, listed)
    if not packing:
        return path
    with xopen(f"{path}.{packing}", "wb", threads=0) as packed:
        packed.write(path.read_bytes())
    path.unlink()
    return Path(f"{path}.{packing}")


def rows_in(path):
    skips = Skips(0)
    found = [row for _, row in rows.read_rows(path, skips)]
    assert not skips.reasons
    return found


# ---- Containers ------------------------------------------------------------------------------------------------------

CELLS = st.text("ab ,;|\t\"'\né日\\{", min_size=1, max_size=12).filter(str.strip)


@given(
    st.lists(st.fixed_dictionaries({"question": CELLS, "answer": CELLS}), min_size=1, max_size=7),
    st.sampled_from(list(WRITERS)),
    st.sampled_from(PACKINGS),
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_rows_come_back_from_any_container_as_they_went_in(tmp_path_factory, listed, kind, packing):
    assert rows_in(store(tmp_path_factory.mktemp("rows") / "a", listed, kind, packing)) == listed


@given(st.lists(st.dictionaries(CELLS, CELLS | st.lists(st.integers())), max_size=5), st.integers(1, 9), st.booleans())
def test_rows_of_a_json_list_do_not_depend_on_where_its_pieces_end(listed, size, is_indented):
    text = json.dumps(listed, indent=is_indented or None)
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    assert list(list_items(pieces, Path())) == listed


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather", "tar"])
def test_rows_in_a_binary_container_need_no_ending_and_a_cut_one_is_named(tmp_path, kind):
    listed = [{"text": f"row {n}" * 200} for n in range(9)]
    content = store(tmp_path / "a", listed, kind).read_bytes()
    (tmp_path / "00000").write_bytes(content)
    assert rows_in(tmp_path / "00000") == listed
    (cut := tmp_path / f"cut.{kind}").write_bytes(content[: len(content) // 2 + 3])
    with pytest.raises(UserError, match=f"cut.{kind} is damaged, cut short"):
        rows_in(cut)


def test_rows_of_a_tar_are_its_neighbouring_files(tmp_path):
    members = [("d/7.jpg", b"J"), ("d/._7.jpg", b""), ("d/7.txt", b"A cat.\n"), ("d/7.json", b'{"width": 3}')]
    write_tar(tmp_path / "a.tar", [*members, ("d/8.txt", b"Alone.\n")])
    picture = {"bytes": b"J", "path": "file.jpg"}
    assert rows_in(tmp_path / "a.tar") == [{"width": 3, "images": [picture], "text": "A cat."}, {"text": "Alone.\n"}]
    write_tar(tmp_path / "a.tar", [("1.jpg", b"J"), ("2.jpg", b"J"), ("1.txt", b"a"), ("2.txt", b"b")])
    with pytest.raises(UserError, match="the files of 1 do not lie together"):
        rows_in(tmp_path / "a.tar")


@pytest.fixture(scope="module")
def contained(gpt2, vlm, video, text, chats, clips):
    """name -> (trainer, its flags, rows, the field that names a file)."""
    lines = text.read_text().splitlines()
    pictures = [str(chats.parent / f"{name}.png") for name in ("wide", "tall", "square", "wide")]
    questions = [
        {"image": name, "question": f'Is "{n}", or é?', "answer": f"No;\n{n}"} for n, name in enumerate(pictures)
    ]
    listed = [clip_row(str(clips.parent / f"{name}.mp4"), move) for name, move in [("a", "pan-up"), ("b", "zoom-in")]]
    return {
        "gpt2": (train_gpt2, gpt2, [{"text": "\n".join(lines[n : n + 9])} for n in range(0, 90, 9)], None),
        "vlm": (train_vlm, vlm, questions, "image"),
        "video": (cog, video, listed * 2, "video_path"),
    }


def every_layout(folder, listed, media_field):
    """name -> what --data is given. The same rows, in the same order."""
    inside = listed
    if media_field:
        names = [row[media_field] for row in listed]
        files = [{"bytes": Path(name).read_bytes(), "path": Path(name).name} for name in names]
        inside = [row | {media_field: file} for row, file in zip(listed, files, strict=True)]
    packed = {"jsonl": "gz", "json": "zst", "tsv": "xz", "jl": "bz2"}
    layouts = {}
    for kind in WRITERS:
        layouts[kind] = store(folder / "a", inside if kind in HOLD_BYTES else listed, kind, packed.get(kind, ""))
    half = len(listed) // 2
    for name, part in {"train-0": inside[:half], "train-1": inside[half:], "test-0": inside[:1]}.items():
        store(folder / "download/data" / name, part, "parquet")
    (folder / "download/README.md").write_text("# A data set\n")
    layouts |= {"folder": folder / "download", "glob": folder / "download/*/train-*.parquet"}
    for kind in ("csv", "jsonl") if media_field else ():
        renamed = [{"file_name" if k == media_field else k: v for k, v in row.items()} for row in listed]
        layouts[f"metadata-{kind}"] = store(folder / kind / "metadata", renamed, kind).parent
    return layouts


@slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["gpt2", "vlm", "video"])
def test_rows_in_every_container_give_the_plain_files_losses(contained, tmp_path, name, ranks):
    trainer, argv, listed, media_field = contained[name]
    layouts = {"plain": write_rows(tmp_path / "plain.jsonl", listed)} | every_layout(tmp_path, listed, media_field)
    flags = words("--steps 2 --batch-size", 4 // ranks, "--val-data", layouts["plain"])
    for layout, data in layouts.items():
        command = argv(tmp_path / "runs" / layout, flags, "--data", data)
        trainer.main(command) if ranks == 1 else run_ranks(ranks, trainer, command)
        assert_same_run(tmp_path / "runs" / layout, tmp_path / "runs/plain")


# ---- Spreadsheets ----------------------------------------------------------------------------------------------------

SHEET = [{"file_name": "a.png", "text": "Tom, asleep; Zoë too"}, {"file_name": "b.png", "text": 'A "cat"\non a mat'}]
BODY = 'a.png{0}"Tom, asleep; Zoë too"{1}b.png{0}"A ""cat""\non a mat"{1}'


@pytest.mark.parametrize(("head", "separator", "end", "encoding"), [
    ("file_name,text\n", ",", "\n", "utf-8"),
    ("file_name;text\r\n", ";", "\r\n", "utf-8-sig"),
    ("FILE_NAME\tText\r\n", "\t", "\r\n", "utf-16"),
    ("File Name|TEXT\r", "|", "\r", "cp1252"),
    ("file_name, text\n", ", ", "\n", "utf-8"),
    ('"file_name","text"\n\n,\n', ",", "\n,\n\n", "utf-8"),
    ("sep=;\nfile_name;text\n", ";", "\n", "utf-8"),
    ("Our cats, 2025;\n;\nFile name;Text\n", ";", "\n", "utf-8"),
    ("Text\n\nfile_name,text\n", ",", "\n", "utf-8"),
])  # fmt: skip
def test_rows_of_a_spreadsheet_are_the_same_however_it_was_exported(tmp_path, head, separator, end, encoding):
    (tmp_path / "A.CSV").write_bytes((head + BODY.format(separator, end)).encode(encoding))
    assert rows_in(tmp_path / "A.CSV") == SHEET


@pytest.mark.parametrize(("content", "cause"), [
    ("a.png,Tom\nb.png,Zoe\n", "no header with a field that we know.*--columns"),
    ("image,text,Text\na.png,b,c\n", "two columns named 'text'"),
    ("image,text\na.png,Tom, asleep\n", "row 2: it has 3 cells, but the header has 2; put text that holds ','"),
    ('image,text\na.png,"Tom\nb.png,Zoe\nc.png,Max\n', "row 2: a cell opens with a quote"),
    ('image\ttext\na.png\t"Tom\nb.png\tZoe\nc.png\t15"\n', "row 2: .* look like further rows"),
])  # fmt: skip
def test_rows_of_an_unclear_spreadsheet_are_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "a.csv").write_text(content)
    skips = Skips()
    with pytest.raises(UserError, match=cause):
        skips.report(len(list(rows.read_rows(tmp_path / "a.csv", skips))))


def test_rows_columns_renames_drops_and_refuses_what_it_cannot_find(tmp_path):
    (tmp_path / "a.csv").write_text("Photo File,Ask,Notes,prompt\na.png,Who?,x,unused\n")
    flags = words("--data x --columns", ["image=Photo File"], "question=ask ignore=notes answer=reply")
    set_context(train_vlm.parse_args(flags))
    assert rows_in(tmp_path / "a.csv") == [{"image": "a.png", "question": "Who?", "prompt (replaced)": "unused"}]
    with pytest.raises(UserError, match="no row has a field 'reply'"):
        check_columns([tmp_path / "a.csv"])


# ---- Folders and the hub ---------------------------------------------------------------------------------------------


def downloaded(folder):
    for name in "train-00000", "train-00001", "validation-00000", "test-00000":
        store(folder / "data" / name, [{"question": name, "answer": "So."}], "parquet")
    for name in "README.md", "dataset_infos.json", "config.yaml", ".gitattributes":
        (folder / name).write_text("{}")
    return folder


def test_rows_of_a_downloaded_folder_are_its_training_split(tmp_path, capsys):
    def stems(pattern, flag="--data"):
        return [file.stem for file in row_files(pattern, flag)]

    assert stems(downloaded(tmp_path)) == ["train-00000", "train-00001"]
    assert "not training on 2 validation or test files" in capsys.readouterr().out
    assert stems(tmp_path, "--val-data") == ["validation-00000"]
    assert len(stems(tmp_path / "data/*")) == 4 and "beside training files" in capsys.readouterr().err


def test_rows_on_the_hub_are_fetched_by_its_library(vlm, tmp_path, monkeypatch, capsys):
    asked = []

    def snapshot(name, **options):
        asked.append((name, options["repo_type"], options["revision"], options["allow_patterns"]))
        return str(tmp_path)

    downloaded(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    train_vlm.main(vlm(tmp_path / "out", "--preview --data hf://datasets/some/set@v2/data/train-*1.parquet"))
    assert re.findall(r"User: (\w+-\d+)", capsys.readouterr().out) == ["train-00001"]
    assert asked[0][:3] == ("some/set", "dataset", "v2") and "data/train-*1.parquet" in asked[0][3]
    assert "should be hf://datasets/OWNER/NAME" in refusal(capsys, train_vlm, vlm(tmp_path / "out", "--data hf://set"))


@slow
@pytest.mark.parametrize("hole", [None, float("nan")])
def test_rows_of_clips_with_gaps_or_other_names_are_the_same_clips(video, clips, tmp_path, hole):
    plain = [clip_row(str(clips.parent / name)) for name in ("a.mp4", "b.mp4")]
    first, second = (dict(row) for row in plain)
    first |= {"pose_file": hole, "caption": first["long_caption"], "long_caption": hole, "file_name": hole}
    second |= {"file_name": second.pop("video_path"), "text": second.pop("long_caption"), "pose_file": hole}
    for name, listed in {"plain": plain, "gaps": [first, second]}.items():
        cog.main(video(tmp_path / name, "--steps 1 --data", write_rows(tmp_path / f"{name}.jsonl", listed)))
    assert metric(tmp_path / "gaps") == metric(tmp_path / "plain")


def test_rows_a_folder_with_no_list_of_clips_is_called_a_folder(video, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("a ball\n")
    assert "is a folder" in refusal(capsys, cog, video(tmp_path / "out", "--data", tmp_path))


# ---- Limits ----------------------------------------------------------------------------------------------------------

UNDER_A_CAP = """
import resource, sys
from pathlib import Path
import pyarrow.parquet
from plaintrain import reading, rows
held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + (3 << 29),) * 2)
for name in sys.argv[1:]:
    try:
        next(rows.read_rows(Path(name), reading.Skips()))
    except reading.UserError as error:
        print(error)
"""


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
def test_rows_that_swell_past_the_limit_are_refused_under_a_memory_cap(tmp_path):
    member = tarfile.TarInfo("1.txt")
    member.size = 1 << 32
    filling = gzip.compress(b"a" * (1 << 24))
    openings = {"jsonl": b'{"text": "', "json": b'[{"text": "', "csv": b'text\n"', "tar": member.tobuf()}
    for kind, opening in openings.items():  # each unpacks to 4 GiB
        (tmp_path / f"a.{kind}.gz").write_bytes(gzip.compress(opening) + filling * 256)
    table = pa.table({"text": pa.array(["a" * (reading.LONGEST_LINE + (1 << 23))])})
    parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", write_statistics=False)
    feather.write_feather(table, str(tmp_path / "a.feather"), compression="zstd")
    files = sorted(map(str, tmp_path.iterdir()), key=lambda name: name[-3:] != ".gz")  # pyarrow keeps its memory
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *files], cwd=ROOT, capture_output=True, text=True)
    messages = done.stdout.splitlines()
    assert len(messages) == len(files), done.stderr
    for file, message in zip(files, messages, strict=True):
        assert message.startswith(file) and re.search("268,435,456|67,108,864", message) and "memory" not in message


# ---- The docs --------------------------------------------------------------------------------------------------------


def test_rows_the_docs_commands_train_on_small_files_in_those_layouts(gpt2, vlm, chats, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    picture = (chats.parent / "wide.png").read_bytes()
    page = {"text": "Rain and tea. " * 5, "id": "<urn:uuid:1>", "dump": "CC-MAIN", "language_score": 0.9}
    diagram = {"images": [{"bytes": picture, "path": None}], "texts": [{"user": "Q", "assistant": "A", "source": "x"}]}
    for shard in range(2):
        store(tmp_path / f"fineweb/sample/10BT/00{shard}_00000", [page] * 10, "parquet")
    store(tmp_path / "the_cauldron/ai2d/train-00000-of-00001-2ce340398c113b79", [diagram] * 3, "parquet")
    store(tmp_path / "photos/metadata", [{"file_name": "a.png", "question": "Q", "answer": "A"}] * 2, "csv")
    (tmp_path / "photos/a.png").write_bytes(picture)
    commands = re.findall(r"^python train_(\w+)\.py (.*?) +#", (ROOT / "docs/data.md").read_text(), re.M)
    sizes = "1,349 tokens to train on", "3 conversations (3 with pictures", "2 conversations (2 with pictures"
    for number, ((name, flags), size) in enumerate(zip(commands, sizes, strict=True)):
        trainer, argv = {"gpt2": (train_gpt2, gpt2), "vlm": (train_vlm, vlm)}[name]
        trainer.main(argv(tmp_path / str(number), "--steps 1", flags))
        assert size in capsys.readouterr().out and metric(tmp_path / str(number))


ENGLISH = "The ferry leaves at six, and the last bus meets it.\n" * 60


@pytest.mark.parametrize("before", ["", ENGLISH], ids=["alone", "after English"])
@pytest.mark.parametrize("encoding, text", [
    ("cp1251", "Кошка спит на окне"), ("cp1250", "Kočka spí na okně"), ("cp1250", "Kot śpi, pies leży na podłodze"),
    ("cp1253", "Καλημέρα κόσμε"), ("cp1254", "Çok şirin, değil mi?"), ("shift_jis", "猫が窓で寝ている"),
    ("mac_roman", "Der Bär läuft über die Straße"), ("cp850", "Un café au lait"),
])  # fmt: skip
def test_rows_another_code_page_is_refused_until_it_is_named(tmp_path, before, encoding, text):
    (tmp_path / "a.txt").write_text(before + text, encoding)
    with pytest.raises(UserError, match="--encoding"):
        list(reading.read_text(tmp_path / "a.txt"))
    context.encoding = encoding
    assert "".join(reading.read_text(tmp_path / "a.txt")) == before + text


@pytest.mark.parametrize("before", ["", ENGLISH], ids=["alone", "after English"])
@pytest.mark.parametrize("text", ["Größe über Äpfel", "El niño comió", "Très bien, à demain", "“Fine” — £5", "Zoë"])
def test_rows_windows_1252_is_read_where_it_is_clear(tmp_path, before, text):
    (tmp_path / "a.txt").write_text(before + text, "cp1252")
    assert "".join(reading.read_text(tmp_path / "a.txt")) == before + text


@pytest.mark.parametrize(
    "before, after", [(b"", b"It\x92s so."), (b"It\x92s " + b"so. " * 50_000, b"")], ids=["late", "early"]
)
def test_rows_a_stray_byte_does_not_turn_utf8_into_garbage(tmp_path, before, after):
    (tmp_path / "a.txt").write_bytes(before + "Zoë is naïve. ".encode() * 20 + after)
    with pytest.raises(UserError, match="--encoding"):
        list(reading.read_text(tmp_path / "a.txt"))


@pytest.mark.parametrize("saved_as, named, text", [
    ("utf-8", "cp1251", "Кошка спит"), ("utf-8-sig", "cp1251", "Кошка спит"), ("utf-16-le", None, "The cat sleeps"),
])  # fmt: skip
def test_rows_unicode_is_read_as_such_beside_files_of_a_code_page(tmp_path, saved_as, named, text):
    (tmp_path / "a.txt").write_text(text, saved_as)
    context.encoding = named
    assert "".join(reading.read_text(tmp_path / "a.txt")) == text


@pytest.mark.parametrize("content, kind", [
    ("Id\tReview Text\n1\tFine\n", "csv"), (",text\n0,Fine\n", "csv"), ("sep=;\nid;text\n1;Fine\n", "csv"),
    ('["One", "Two"]', "json"), ('{\n  "data": []\n}', "json"),
    ("Well, yes\nWell, no\n", None), ("ROMEO\tHello there.\nJULIET\tHi.\n", None), ('["Hi," he said]', None),
])  # fmt: skip
def test_rows_under_another_ending_are_told_from_prose(tmp_path, content, kind):
    (tmp_path / "a.txt").write_text(content)
    assert rows.kind_of(tmp_path / "a.txt") == kind


@pytest.mark.parametrize("items", [["net", "it's", 'a "b" c', "x' 'y"] * 9, [{"answer": "a b"}, {"answer": "}"}]])
def test_rows_a_list_in_a_cell_may_be_as_numpy_prints_it(items):
    assert rows.unquoted(str(np.array(items, object))) == rows.unquoted(str(items)) == items


def test_rows_an_empty_parquet_shard_has_none(tmp_path):
    parquet.write_table(pa.table({"text": pa.array([], pa.string())}), tmp_path / "a.parquet")
    assert rows_in(tmp_path / "a.parquet") == []


def test_rows_over_one_in_a_hundred_may_not_vanish_even_from_the_cache(gpt2, vlm, tmp_path, capsys):
    for trainer, argv, row in (train_gpt2, gpt2, {"text": "Tea."}), (train_vlm, vlm, {"prompt": "Q", "answer": "A"}):
        data = write_rows(tmp_path / "a.jsonl", [row] * 98 + [{"id": 1}] * 2)
        trainer.main(argv(tmp_path / trainer.__name__, "--steps 1 --skip-limit 0.1 --data", data))
        refused = refusal(capsys, trainer, argv(tmp_path / "out", "--data", data))
        assert "2 of 100 samples are unusable, too many for --skip-limit 0.01" in refused


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory")], ids=repr)
def test_rows_a_lack_of_memory_is_no_bad_row(tmp_path, error):
    skips = Skips(1)
    with pytest.raises(type(error)), skips.sample("row 1"), decoding(write_rows(tmp_path / "a.png", [])):
        raise error
    assert not skips.reasons


def test_rows_terminal_codes_in_the_data_stay_text(vlm, tmp_path, capsys):
    rows = [{"question": "Q", "answer": "\x1b[2JGone\x9b"}, {"question": "Q", "answer": "A", "image": "\x1b[31m.png"}]
    train_vlm.main(vlm(tmp_path / "out", "--preview --data", write_rows(tmp_path / "a.jsonl", rows)))
    printed = "".join(capsys.readouterr())
    assert r"\x1b[2JGone\x9b" in printed and r"\x1b[31m.png" in printed and not re.search("[\x1b\x9b]", printed)
