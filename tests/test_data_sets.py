"""A data set's folder gives the files that its card names, and the hub is asked for no others."""

import shutil

import huggingface_hub
import pytest
import yaml
from huggingface_hub.utils import filter_repo_objects
from PIL import Image
from test_corpus import documents_of

import train_gpt2
import train_vlm
from plaintrain.messages import UserError
from plaintrain.rows import data_files
from plaintrain.rows.data_sets import row_splits

from helpers import metric, words, write_rows


def data_set(folder, names, *configs):
    """Each file holds its own name."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / name, [{"text": name}])
    if configs:
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': list(configs)})}---\n# About")
    return folder


def config(name, **splits):
    return {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}


def test_data_sets_the_card_names_the_splits_and_the_configs(tmp_path):
    names = "a/2023.jsonl a/2024.jsonl b/test-run.jsonl"
    configs = config("a", train="a/2023.*", test="a/2024.*"), config("b", train="b/*")
    folder = data_set(tmp_path / "set", names, *configs)
    with pytest.raises(UserError, match=r"one of its configs.*: a, b"):
        documents_of(tmp_path, folder)
    assert documents_of(tmp_path, f"{folder}:a") == ["a/2023.jsonl"]
    data_set(folder, names, configs[0], configs[1] | {"default": True})
    assert documents_of(tmp_path, folder) == ["b/test-run.jsonl"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_data_sets_a_card_may_be_saved_by_notepad(tmp_path, encoding):
    folder = data_set(tmp_path / "set", "a.jsonl b.jsonl", config("default", train="a.*", test="b.*"))
    (folder / "README.md").write_text((folder / "README.md").read_text(), encoding, newline="\r\n")
    assert documents_of(tmp_path, folder) == ["a.jsonl"]


def test_data_sets_one_listing_of_two_splits_is_refused(tmp_path):
    for name in "train", "test":
        (tmp_path / name).mkdir()
    listing = write_rows(tmp_path / "metadata.jsonl", [{"file_name": "train/a.png"}])
    assert row_splits(tmp_path) == {"train": [listing]}  # the test pictures have no labels
    write_rows(listing, [{"file_name": "train/a.png"}, {"image": "images\\test\\b.png"}])
    with pytest.raises(UserError, match="test and train together"):
        row_splits(tmp_path)


@pytest.mark.parametrize("names, trained", [
    ("dev-blogs.jsonl medical-test-results.jsonl news.jsonl", 3), ("corpus.jsonl corpus_test.jsonl", 1),
    ("a.jsonl test.jsonl", 1), ("c4-train.0.jsonl c4-validation.0.jsonl", 1),
    ("trainset.jsonl testset.jsonl", 1), ("trainData.jsonl valData.jsonl", 1), ("train.jsonl val_unseen.jsonl", 1),
    ("2023_stats.json state.json", 2), ("alpaca_train.jsonl dolly_val.jsonl", 1), ("a.jsonl README_english.md", 1),
    ("a.jsonl b.jsonl train.txt", 2),
])  # fmt: skip
def test_data_sets_a_word_in_a_title_names_no_split(tmp_path, names, trained):
    assert documents_of(tmp_path, data_set(tmp_path / "set", names)) == names.split()[:trained]


@pytest.mark.parametrize("names", [
    "train.jsonl news.jsonl dev-blogs.jsonl", "val.jsonl test.jsonl", "dog-training.jsonl dev-blogs.jsonl",
])  # fmt: skip
def test_data_sets_an_unclear_split_is_refused(tmp_path, names):
    with pytest.raises(UserError, match=r"name (the|its) files"):
        documents_of(tmp_path, data_set(tmp_path / "set", names))


@pytest.mark.parametrize("names", ["train/a.txt val/b.txt prepare.py", "train.txt valid.txt test.txt vocab.json"])
def test_data_sets_splits_of_plain_text_hold_beside_a_script_or_a_vocabulary(tmp_path, names):
    assert documents_of(tmp_path, data_set(tmp_path / "set", names)) == names.split()[:1]


def test_data_sets_a_shelf_of_books_has_no_splits(tmp_path):
    names = "dog-training.txt poems.txt the-test.txt"
    assert documents_of(tmp_path, data_set(tmp_path / "set", names)) == names.split()


def test_data_sets_a_card_that_names_a_missing_file_is_refused_and_other_headings_are_no_cards(tmp_path):
    folder = data_set(tmp_path / "set", "a.jsonl", config("default", train=["a.jsonl", "b.jsonl"]))
    with pytest.raises(UserError, match=r"such as b\.jsonl"):
        documents_of(tmp_path, folder)
    (folder / "README.md").write_text("---\ntitle: Notes: my life\n---\n")
    assert documents_of(tmp_path, folder) == ["a.jsonl"]


def test_data_sets_links_are_followed_and_each_file_counts_once(tmp_path):
    folder = data_set(tmp_path / "set", "a/here.jsonl")
    for name, target in {"b": data_set(tmp_path / "disk", "there.jsonl"), "c": folder / "a", "a/up": folder}.items():
        (folder / name).symlink_to(target)
    assert documents_of(tmp_path, folder) == ["a/here.jsonl", "there.jsonl"]


@pytest.mark.parametrize("data", [".", "**/*"])
def test_data_sets_our_own_output_is_not_data(gpt2, text, tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    shutil.copy(text, tmp_path)
    for run in "first", "second":
        train_gpt2.main(gpt2(f"out/{run}", "--steps 2 --cache-dir cache --data", data))
    assert metric(tmp_path / "out/first") == metric(tmp_path / "out/second")


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    """Serves tmp_path / remote, by the library's own matching. Returns a function: (revisions, files) so far."""
    remote, local, revisions = tmp_path / "remote", tmp_path / "local", set()

    def names_in(folder):
        return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())

    def snapshot(name, revision, repo_type, **patterns):
        revisions.add(revision)
        local.mkdir(exist_ok=True)
        for file in filter_repo_objects(names_in(remote), **patterns):
            (local / file).parent.mkdir(parents=True, exist_ok=True)
            if not (local / file).exists():
                shutil.copy(remote / file, local / file)
        return str(local)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return lambda: (revisions, [name for name in names_in(local) if name != "README.md"])


@pytest.mark.parametrize("address, revision, fetched", [
    (":small", None, "sample/10/a.jsonl"), ("", None, "data/2023/a.jsonl"),
    ("/sample/10", None, "sample/10/a.jsonl sample/10/old/a.jsonl"),
    ("/sample/*/a.jsonl", None, "sample/10/a.jsonl sample/100/a.jsonl"),
    ("@refs/convert/parquet/sample/100", "refs/convert/parquet", "sample/100/a.jsonl"),
    ("@refs/pr/7:small", "refs/pr/7", "sample/10/a.jsonl"),
    ("@my%2Fbranch/data/**/*.jsonl", "my/branch", "data/2023/a.jsonl"),
])  # fmt: skip
def test_data_sets_only_what_an_address_names_is_fetched(on_hub, tmp_path, address, revision, fetched):
    names = "data/2023/a.jsonl sample/10/a.jsonl sample/10/old/a.jsonl sample/100/a.jsonl"
    data_set(tmp_path / "remote", names, config("default", train="data/*/*"), config("small", train="sample/10/*"))
    assert documents_of(tmp_path, f"hf://datasets/some/set{address}") == fetched.split()
    assert on_hub() == ({revision}, fetched.split())


def test_data_sets_what_the_files_need_beside_them_is_fetched_too(on_hub, vlm, tmp_path, capsys):
    remote = data_set(tmp_path / "remote", "web/a.bin web/a.idx web/a.jsonl photos/notes.jsonl")
    data_files.matches_of("hf://datasets/some/set/web/*.bin")
    assert on_hub()[1] == ["web/a.bin", "web/a.idx"]
    Image.new("RGB", (8, 8)).save(remote / "photos/a.png")
    write_rows(remote / "rows.jsonl", [{"image": "photos/a.png", "caption": "Night."}])
    train_vlm.main(words(vlm(tmp_path / "out"), "--preview --data hf://datasets/some/set/*.jsonl"))
    assert "Night." in capsys.readouterr().out
    assert on_hub()[1] == ["photos/a.png", "rows.jsonl", "web/a.bin", "web/a.idx"]
