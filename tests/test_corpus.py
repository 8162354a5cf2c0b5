"""GPT-2's data as people have it: encodings, shards of tokens, downloaded folders and mixtures."""

import functools
import json
import pickle
import re
import resource
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_rows import store
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import train_gpt2
from plaintrain import reading
from plaintrain.context import context
from plaintrain.gpt2 import corpus, splitting
from plaintrain.gpt2.vocabularies import byte_vocabulary
from plaintrain.messages import UserError
from plaintrain.shared_flags import context_of

from helpers import ARTICLES, final, python, refusal, slow, token_windows, words, write_rows


def streams(cache, *flags, vocabulary=None):
    """The training tokens and the held-out ones."""
    args = train_gpt2.parse_args(words("--seq-len 8 --cache-dir", cache / ".cache", *flags))
    with context_of(args):
        context.as_text = args.dataset == "text"
        files, val_files, _ = corpus.choose_files(args)
        config = SimpleNamespace(vocab_size=70001)
        both = train_gpt2.load_data(files, val_files, vocabulary or byte_vocabulary(), config, args)
    return [windows.read(0, windows.size).tolist() if windows.size else [] for windows in both]


def texts_of(cache, *flags):
    return [byte_vocabulary().decode(tokens).split("<|endoftext|>") for tokens in streams(cache, *flags)]


def documents_of(cache, data, *flags):
    return texts_of(cache, "--val-fraction 0 --data", data, *flags)[0]


# ---- Text ------------------------------------------------------------------------------------------------------------

FOREIGN = {"cp1251": "Кошка спит на окне", "cp1253": "Η γάτα κοιμάται", "shift_jis": "猫が窓で寝ている"}  # noqa: RUF001


@pytest.mark.parametrize("encoding", FOREIGN)
def test_corpus_a_foreign_encoding_is_named_or_warned_of_at_every_start(tmp_path, capsys, encoding):
    (tmp_path / "a.txt").write_text(FOREIGN[encoding], encoding=encoding)
    for _ in "cold", "warm":
        try:
            (garbled,) = documents_of(tmp_path, tmp_path / "a.txt")
            message = capsys.readouterr().err
            assert garbled[:8] in message
        except UserError as error:  # some bytes are nothing in Windows-1252
            message = str(error)
        assert "--encoding" in message
    capsys.readouterr()
    assert documents_of(tmp_path, tmp_path / "a.txt", "--encoding", encoding) == [FOREIGN[encoding]]
    assert not capsys.readouterr().err


@given(st.text("aé€ß日😀’ \n", min_size=1, max_size=20), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))  # noqa: RUF001
def test_corpus_unicode_is_never_misguessed_however_short(content, encoding):
    assert "".join(reading.decode([content.encode(encoding)], "a.txt")) == content
    assert not context.warned


@pytest.mark.parametrize("name", ["a.jl", "a.jsonl.txt", "a.JSONL", "a.data", "a.txt", "a"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_corpus_rows_are_known_under_any_ending(tmp_path, capsys, name, encoding):
    listed = [{"id": 1, "text": "One."}, {"id": 2, "text": "Two."}]
    forms = ["\n".join(map(json.dumps, listed)), json.dumps(listed, indent=2)]
    for form in forms if "j" in name.lower() else [*forms, "id\ttext\n1\tOne.\n2\tTwo.\n"]:
        (tmp_path / name).write_text(form, encoding)
        assert documents_of(tmp_path, tmp_path / name) == ["One.", "Two."]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("text", ["Well, well\nso it goes, they say, again\n", "{a} is a set\n", "[1] See above\n"])
def test_corpus_prose_is_not_taken_for_rows(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert documents_of(tmp_path, tmp_path / "a.txt") == [text]


def test_corpus_a_spreadsheet_gives_its_column_of_text(tmp_path):
    (tmp_path / "a.csv").write_text("Id;Body\n1;One, two.\n2;Three.\n")
    assert documents_of(tmp_path, tmp_path / "a.csv", "--columns text=body") == ["One, two.", "Three."]
    assert documents_of(tmp_path, tmp_path / "a.csv", "--dataset text") == [(tmp_path / "a.csv").read_text()]
    with pytest.raises(UserError, match=r"no `text` column.*--columns text="):
        documents_of(tmp_path, tmp_path / "a.csv")


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak from /proc")
def test_corpus_one_row_of_40_mb_is_tokenised_in_little_memory(small_bpe, tmp_path):
    small_bpe.save(tmp_path)
    write_rows(tmp_path / "a.jsonl", [{"text": "the cat sees rain.\n" * 2_100_000}])
    script = "import sys, train_gpt2; train_gpt2.main(sys.argv[1:]); print(open('/proc/self/status').read())"
    flags = "--model tiny --seq-len 8 --steps 1 --val-num 1 --max-new-tokens 0 --tokenizer"
    places = "--data", tmp_path / "a.jsonl", "--cache-dir", tmp_path, "--out-dir", tmp_path / "out"
    status = python(["-c", script], flags, tmp_path / "tokenizer.json", *places)
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 1_500_000
    (cached,) = (tmp_path / "v2/tokens").glob("*.bin")
    (line,) = small_bpe.encode([("", "the cat sees rain.\n")])
    assert np.array_equal(np.fromfile(cached, "<u2"), np.tile(line, 2_100_000))


# ---- Tokens ----------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32", "int64"])
@pytest.mark.parametrize("vocab_size", [256, 50257, 70001])
def test_corpus_wide_tokens_in_a_bare_bin_are_noticed(tmp_path, capsys, dtype, vocab_size):
    tokens = np.random.default_rng(0).integers(vocab_size, size=4000).astype(dtype)
    tokens.tofile(tmp_path / "a.bin")
    assert streams(tmp_path, "--val-fraction 0 --data", tmp_path / "a.bin")[0] == tokens.tolist()
    assert ("--token-dtype" in capsys.readouterr().err) == (dtype != "uint16")
    assert (
        streams(tmp_path, "--val-fraction 0 --token-dtype", dtype, "--data", tmp_path / "a.bin")[0] == tokens.tolist()
    )
    assert not capsys.readouterr().err


def test_corpus_npy_shards_and_old_numpy_pickles_hold_the_same_tokens(tmp_path):
    tokens = np.concatenate(ARTICLES)
    (tmp_path / "shards").mkdir()
    np.save(tmp_path / "shards/0.npy", tokens[:7].astype(np.uint64))
    np.save(tmp_path / "shards/1.npy", tokens[7:].astype(">i4").reshape(6, 10))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([np.array(article) for article in ARTICLES], protocol=2))
    for name in "shards", "a.pkl":
        assert streams(tmp_path, "--val-fraction 0 --data", tmp_path / name)[0] == tokens.tolist()
    np.save(tmp_path / "floats.npy", np.ones(9))
    with pytest.raises(UserError, match="float64, and not token ids"):
        token_windows(tmp_path, "--data", tmp_path / "floats.npy")


def test_corpus_more_shards_than_file_handles_are_read(tmp_path):
    tokens = np.arange(1, 11001, dtype="<u2")
    for number, shard in enumerate(np.split(tokens, 1100)):
        shard.tofile(tmp_path / f"{number:04}.bin")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        assert streams(tmp_path, "--val-fraction 0 --data", tmp_path)[0] == tokens.tolist()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def bos_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2, "red": 3, "ball": 4}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "bos.json"))
    return folder / "bos.json"


def test_corpus_a_bos_is_added_in_training_as_the_checkpoint_adds_it(gpt2, tmp_path):
    from transformers import AutoTokenizer

    data = write_rows(tmp_path / "a.jsonl", [{"text": "red ball"}] * 20)
    flags = words("--steps 1 --data", data, "--cache-dir", tmp_path, "--tokenizer", bos_tokenizer(tmp_path))
    train_gpt2.main(gpt2(tmp_path / "out", flags))
    theirs = AutoTokenizer.from_pretrained(final(tmp_path / "out"))
    (cached,) = (tmp_path / "v2/tokens").glob("*.bin")
    assert theirs("red ball").input_ids == [1, 3, 4]
    assert np.fromfile(cached, "<u2").tolist() == ([1, 3, 4, theirs.eos_token_id] * 20)[:-1]


# ---- Folders ---------------------------------------------------------------------------------------------------------


def test_corpus_a_downloaded_folder_gives_its_own_splits(tmp_path):
    for name in "train.00000", "train.00001", "validation.00000":
        store(tmp_path / "c4/en" / f"c4-{name}", [{"text": f"The file {name}.", "url": "x"}], "json", "gz")
    store(tmp_path / "c4/en/c4-test", [{"text": "Never."}], "parquet")
    for name in "README.md", "c4.py", "card.yaml":
        (tmp_path / "c4" / name).write_text("Paperwork.")
    train, val = texts_of(tmp_path, "--data", tmp_path / "c4")
    assert train == ["The file train.00000.", "The file train.00001."] and val == ["The file validation.00000."]


def test_corpus_a_plain_folder_of_markdown_and_source_is_all_data(tmp_path):
    names = ["README.md", "ci.yaml", "test_io.py", "tests/val.py", "train.py"]
    (tmp_path / "repo/tests").mkdir(parents=True)
    for name in names:
        (tmp_path / "repo" / name).write_text(name)
    assert documents_of(tmp_path, tmp_path / "repo") == names


# ---- Mixtures --------------------------------------------------------------------------------------------------------


def mixture(folder, *entries):
    lines = [f"  - {json.dumps(entry)}" for entry in entries]
    (folder / "mix.yaml").write_text("\n".join(["datasets:", *lines]))
    return folder / "mix.yaml"


@pytest.fixture
def two_sources(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 9000)
    (tmp_path / "b.txt").write_text("b" * 1000)
    return tmp_path / "a.txt", tmp_path / "b.txt"


def test_corpus_held_out_text_comes_from_every_source(two_sources, tmp_path):
    train, val = map(Counter, streams(tmp_path, "--data", *two_sources))
    assert (val[97], val[98]) == (450, 50) and (train[97], train[98]) == (8550, 950)


@pytest.mark.parametrize("weights", [(1, 3), ("25%", "75%"), (0.25, 0.75)])
def test_corpus_a_weight_is_a_sources_share_of_the_tokens(two_sources, tmp_path, weights):
    entries = [{"json_path": path.name, "weight": weight} for path, weight in zip(two_sources, weights, strict=True)]
    train, val = map(Counter, streams(tmp_path, "--data", mixture(tmp_path, *entries)))
    assert train[98] / train[97] == pytest.approx(3, rel=0.01) and train[97] + val[97] == 9000 and val[98]


def test_corpus_a_mixture_takes_a_part_of_the_rows_and_of_tokens_too(tmp_path):
    store(tmp_path / "a", [{"text": str(n)} for n in range(10)], "parquet")
    np.array([120, 121], "<u2").tofile(tmp_path / "b.bin")
    parts = [{"json_path": "a.parquet", "sampling_strategy": strategy} for strategy in ("first:2", "end:20%")]
    assert documents_of(tmp_path, mixture(tmp_path, *parts, {"json_path": "b.bin"})) == ["0", "1", "8", "9xy"]


@pytest.mark.parametrize(("entries", "message"), [
    ([{"json_path": "a.txt", "weight": 1}, {"json_path": "b.txt"}], "some sources have a weight and some have none"),
    ([{"json_path": "a.txt", "weight": -1}], "entry 1: its weight"),
    ([{"json_path": "a.txt", "weight": 0}], "every source has a weight of 0"),
    ([{"json_path": "a.txt", "sampling_strategy": "first:3"}], "is one stream; use weight"),
    ([{"json_path": "c.txt"}], "c.txt: there is no such file"),
])  # fmt: skip
def test_corpus_a_bad_mixture_is_refused(gpt2, two_sources, tmp_path, capsys, entries, message):
    assert message in refusal(capsys, train_gpt2, gpt2(tmp_path / "out", "--data", mixture(tmp_path, *entries)))


@given(
    st.lists(st.tuples(st.integers(4, 60), st.integers(1, 9)), min_size=1, max_size=4),
    st.integers(0, 100),
    st.booleans(),
)
def test_corpus_no_held_out_token_is_trained_on_and_none_is_lost(scratch, sources, percent, is_weighted):
    sizes = [size for size, _ in sources]
    weights = [weight for _, weight in sources] if is_weighted else None
    tokens = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    files = corpus.Files(range(len(sizes)))
    files.sources = [corpus.Files([number]) for number in files]
    for source in files.sources:
        source.weight = weights and weights[source[0]]
    args = train_gpt2.parse_args(words("--seq-len 4 --val-fraction", percent / 200, "--cache-dir", scratch))
    total = sum(sizes) - int(sum(sizes) * (1 - percent / 200))
    cut = functools.partial(train_gpt2.Windows, seq_len=4, vocab_size=1000)
    cache = SimpleNamespace(args=args, read_source=lambda source, *_: [("", tokens[source[0]])])
    split = splitting.split(files, [], byte_vocabulary(), cache, None, cut)
    train, val = ([int(n) for _, part in parts for n in np.asarray(part)] for parts in split)
    assert len(val) == total and not set(train) & set(val) and len({*train, *val}) == sum(sizes)
