"""train_gpt2.py: its models, token formats, benchmarks and loop."""

import contextlib
import dataclasses
import fcntl
import functools
import json
import math
import os
import pickle
import pkgutil
import random
import shutil
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import dist
import kernels
import train_gpt2
from plaintrain.checkpoints import checkpoints
from plaintrain.gpt2.corpus import find_files, masked_crc
from plaintrain.gpt2.token_cache import TokenCache, whole_words
from plaintrain.gpt2.token_formats import example_ids, map_megatron, map_tokens
from plaintrain.gpt2.vocabularies import byte_vocabulary, own_vocabulary, stored_vocabulary
from plaintrain.messages import UserError
from plaintrain.order import shuffled
from plaintrain.reading import read_json
from plaintrain.sources import Source

from helpers import (
    ARTICLES,
    PROCESSES,
    ROOT,
    Foreign,
    assert_same_run,
    exit_codes,
    final,
    gpt2_logits,
    hub,
    metric,
    mutated,
    open_gpt2,
    poison,
    python,
    refusal,
    relative_error,
    run_ranks,
    signal_at_step,
    slow,
    start_ranks,
    stop_and_resume,
    token_windows,
    words,
    write_rows,
)

# ---- Model and data --------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("name", "size"),
    [("gpt2", 124_439_808), ("gpt2-medium", 354_823_168), ("gpt2-large", 774_030_080), ("gpt2-xl", 1_557_611_200)],
)
def test_gpt2_presets_have_the_published_sizes(name, size):
    given = SimpleNamespace(source=None, vocabulary=SimpleNamespace(size=50257))
    with torch.device("meta"):
        model = train_gpt2.GPT2(train_gpt2.make_config(given, train_gpt2.parse_args(["--model", name])))
    assert sum(p.numel() for p in model.parameters()) == size


@slow
def test_gpt2_released_weights_give_transformers_logits_and_greedy_text(capsys):
    from transformers import AutoTokenizer, GPT2LMHeadModel

    folder, prompt = hub("openai-community/gpt2"), "The quick brown fox, having read Tolstoy's  café menu,"
    theirs, tokenizer = GPT2LMHeadModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    assert relative_error(gpt2_logits(open_gpt2(folder), tokens), theirs(tokens).logits) < 1e-4
    train_gpt2.main(
        words("--model openai-community/gpt2 --dtype fp32 --temperature 0 --max-new-tokens 8 --prompt", [prompt])
    )
    assert capsys.readouterr().out == tokenizer.decode(theirs.generate(tokens, max_new_tokens=8)[0]) + "\n"


@pytest.mark.parametrize("flags", ["--arch gpt2 --tokenizer byte", "--arch modern --tokenizer char --optimizer muon"])
def test_gpt2_checkpoints_open_in_transformers(gpt2, text, tmp_path, capsys, flags):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    train_gpt2.main(gpt2(tmp_path, flags, "--steps 30 --lr 0.02 --val-fraction 0.1"))
    theirs, report = AutoModelForCausalLM.from_pretrained(final(tmp_path), output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(final(tmp_path))
    tokens = tokenizer(text.read_text(), return_tensors="pt").input_ids
    assert not any(report.values()) and tokenizer.decode(tokens[0]) == text.read_text()
    assert relative_error(gpt2_logits(open_gpt2(tmp_path), tokens[:, :16]), theirs(tokens[:, :16]).logits) < 1e-5

    held_out = tokens[0, int(0.9 * tokens.shape[1]) :]
    logits = torch.cat([theirs(row[None]).logits[0] for row in held_out[:-1].split(16)])
    first, last = metric(tmp_path, "val_loss")
    assert last == pytest.approx(F.cross_entropy(logits, held_out[1:]).item(), rel=1e-5) and last < first / 2

    capsys.readouterr()
    train_gpt2.main(words("--model", tmp_path, "--dtype fp32 --top-k 1 --max-new-tokens 30 --prompt the"))
    greedy = theirs.generate(tokenizer("the", return_tensors="pt").input_ids, max_new_tokens=13)
    assert capsys.readouterr().out.startswith(tokenizer.decode(greedy[0]))  # ours goes on past the context of 16


@pytest.mark.parametrize("arch", ["gpt2", "modern"])
def test_gpt2_training_follows_transformers_with_torchs_adamw(gpt2, text, tmp_path, arch):
    from transformers import AutoModelForCausalLM

    train_gpt2.main(gpt2(tmp_path / "start", "--arch", arch))
    flags = "--steps 3 --lr 0.003 --lr-schedule constant --weight-decay 0 --val-fraction 0 --log-every 1 --dtype fp32"
    train_gpt2.main(
        words(
            "--model", tmp_path / "start", flags, "--data", text, "--cache-dir", tmp_path, "--out-dir", tmp_path / "on"
        )
    )
    theirs, tokens = (
        AutoModelForCausalLM.from_pretrained(final(tmp_path / "start")),
        torch.tensor(list(text.read_bytes())),
    )
    optimizer, losses = torch.optim.AdamW(theirs.parameters(), 0.003, (0.9, 0.95), weight_decay=0), []
    for numbers in shuffled(np.arange(36), math.ceil((len(tokens) - 1) / 16), 1234).reshape(3, 12):
        rows = [tokens[n * 16 : n * 16 + 17] for n in numbers]
        logits = torch.cat([theirs(row[None, :-1]).logits[0] for row in rows])
        (loss := F.cross_entropy(logits, torch.cat([row[1:] for row in rows]))).backward()
        losses.append(loss.item())
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert metric(tmp_path / "on") == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("arch", ["gpt2", "modern"])
def test_gpt2_adapters_open_in_peft(gpt2, text, tmp_path, arch):
    from peft import AutoPeftModelForCausalLM

    train_gpt2.main(gpt2(tmp_path / "base", "--arch", arch))
    flags = words("--lora-rank 2 --lr 0.05 --steps 4 --data", text, "--cache-dir", tmp_path)
    train_gpt2.main(words("--model", tmp_path / "base", flags, "--out-dir", tmp_path / "lora"))
    tokens, theirs = torch.arange(97, 113)[None], AutoPeftModelForCausalLM.from_pretrained(final(tmp_path / "lora"))
    ours = gpt2_logits(open_gpt2(tmp_path / "lora"), tokens)
    assert relative_error(ours, theirs(tokens).logits) < 1e-5
    assert relative_error(ours, gpt2_logits(open_gpt2(tmp_path / "base"), tokens)) > 1e-4


def test_gpt2_padding_ids_are_never_drawn():
    vocabulary, args = byte_vocabulary(), train_gpt2.parse_args(words("--top-k 0 --max-new-tokens 40"))
    model = train_gpt2.build_model(train_gpt2.Config("gpt2", 5000, 1, 1, 16, 64, 16), {}, None, args, dist.Mesh())
    drawn = []
    model.transformer.wte.register_forward_pre_hook(lambda _, inputs: drawn.append(int(inputs[0].max())))
    train_gpt2.generate(model, vocabulary, "a", args, dist.Mesh())
    assert len(drawn) > 5 and max(drawn) < 257


def test_gpt2_doc_attention_equals_each_document_alone():
    args, tokens = train_gpt2.parse_args([]), np.array([1, 2, 3, 0, 4, 5, 0, 0, 6, 7, 8, 9, 0, 3, 2, 1, 5])
    model = train_gpt2.build_model(train_gpt2.Config("gpt2", 10, 2, 2, 32, 8, 32), {}, None, args, dist.Mesh())
    packed = model(train_gpt2.Windows([("x", tokens)], 8, 10, separator=0).batch([0, 1]))
    spans = (0, 3), (3, 6), (6, 7), (7, 8), (8, 12), (12, 16)
    assert_close(packed, sum(model(train_gpt2.Windows([("x", tokens[a : b + 1])], 8, 10).batch([0])) for a, b in spans))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(1, 9))
def test_gpt2_windows_make_each_token_a_target_once(sizes, seq_len):
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    windows = train_gpt2.Windows([("x", part) for part in parts], seq_len, 100)
    batch = windows.batch(list(range(len(windows))))
    real = batch.weights > 0
    assert batch.targets[real].tolist() == list(range(1, sum(sizes))) == (batch.tokens[real] + 1).tolist()


@given(st.lists(st.text("ab's \n.ë", min_size=1), max_size=8))
def test_gpt2_streaming_gives_the_tokens_of_the_whole_text(small_bpe, pieces):
    streamed = small_bpe.encode([("x", piece) for piece in whole_words(iter(pieces))])
    assert [token for ids in streamed for token in ids] == small_bpe.tokenizer.encode("".join(pieces)).ids


def shard_bytes(tokens, magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(tokens), *[0] * 253], "<i4").tobytes() + np.array(tokens, dtype).tobytes()


def test_gpt2_an_older_model_folder_keeps_its_own_tokenizer(small_bpe, text, tmp_path):
    small_bpe.tokenizer.model.save(str(tmp_path))
    found = own_vocabulary(Source("x", [tmp_path], {}, {}), wanted=None)
    assert found.encode([("x", text.read_text())]) == small_bpe.encode([("x", text.read_text())])


def test_gpt2_every_format_gives_the_same_tokens(tmp_path):
    documents = ["first one\n", "sécond", "third"]
    tokens = [*documents[0].encode(), 256, *documents[1].encode(), 256, *documents[2].encode()]
    (tmp_path / "folder" / "sub").mkdir(parents=True)
    for name, document in zip(["a.txt", "b.md", "sub/c", ".hidden", "x.png"], [*documents, "no", "\0"], strict=True):
        (tmp_path / "folder" / name).write_text(document, encoding="utf-8")
    (tmp_path / "folder" / "stray.pkl").write_bytes(pickle.dumps({}))
    (tmp_path / "folder" / "events.out").write_bytes(bytes(8) + masked_crc(bytes(8)))
    (tmp_path / "rows.JSONL").write_text("\n\n".join(json.dumps({"text": document}) for document in documents))
    (tmp_path / "list.jsonl").write_text(json.dumps([{"text": document} for document in documents], indent=1))
    np.array(tokens, "<u2").tofile(tmp_path / "raw.bin")
    (tmp_path / "shard_0.bin").write_bytes(shard_bytes(tokens[:7]))
    (tmp_path / "shard_1.bin").write_bytes(shard_bytes(tokens[7:], 20240801, 7, "<u4"))
    args = train_gpt2.parse_args(words("--seq-len 4 --cache-dir", tmp_path / "cache"))
    for name in "folder", "rows.JSONL", "list.jsonl", "raw.bin", "shard_*.bin":
        files = find_files([str(tmp_path / name)], "--data")
        train, _ = train_gpt2.load_data(files, [], byte_vocabulary(), SimpleNamespace(vocab_size=257), args)
        assert train.read(0, 100).tolist() == tokens, name


@given(mutated(shard_bytes([1, 2, 3])[:12]), st.integers(1000, 1030))
def test_gpt2_a_damaged_shard_gives_tokens_or_our_own_error(tmp_path_factory, header, size):
    (path := tmp_path_factory.mktemp("shard") / "a.bin").write_bytes(header.ljust(size, b"\0"))
    try:
        assert map_tokens(path).nbytes in (size, size - 1024)
    except UserError as error:
        assert str(path) in str(error)


def test_gpt2_text_is_tokenized_once_until_it_or_its_reader_changes(tmp_path):
    def tokens(documents=train_gpt2.documents):
        ((_, found),) = TokenCache(args, documents).tokenize([path], vocabulary)
        return bytes(np.asarray(found).tolist()), os.stat(found.read.args[0]).st_ino

    (path := tmp_path / "a.txt").write_text("abc")
    vocabulary, status = byte_vocabulary(), path.stat()
    args = train_gpt2.parse_args(words("--cache-dir", tmp_path))
    assert tokens() == tokens() and tokens()[0] == b"abc"
    time.sleep(0.02)  # a file system's clock ticks coarsely
    path.write_text("xyz")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    stock = tokens()
    assert stock[0] == b"xyz"
    assert tokens(functools.partial(lambda *_: [("here", iter(["new"]))]))[0] == b"new"
    assert tokens(lambda *_: [("here", iter(["old"]))])[0] == b"old"
    assert tokens() == stock


# ---- Token formats and benchmarks ------------------------------------------------------------------------------------


@pytest.mark.parametrize("name", [
    "corpus", "corpus.idx", "corpus.bin", "corpus.*", "corpus --dataset mmap", "all.tfrecord", "records",
    "records --dataset tfrecord", "records-00000-of-00001", "lists.pkl", "arrays.dat", "oldest.dat --dataset pickle",
    "nanogpt",
])  # fmt: skip
def test_gpt2_each_token_format_gives_the_same_windows(token_files, tmp_path, monkeypatch, name):
    monkeypatch.chdir(token_files)
    (train, _), tokens = token_windows(tmp_path, "--stride 3 --data", name), np.concatenate(ARTICLES).tolist()
    batch = train.batch(list(range(len(train))))
    windows = [row[weights > 0].tolist() for row, weights in zip(batch.targets, batch.weights, strict=True)]
    assert windows == [tokens[start + 1 : start + 9] for start in range(0, 61, 3)]


def write_with_megatron(folder):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    for name, dtype, modes in ("narrow", np.uint16, False), ("wide", np.int32, True):
        builder = IndexedDatasetBuilder(f"{folder}/{name}.bin", dtype, multimodal=modes)
        for article in ARTICLES:
            builder.add_item(torch.tensor(article))
            builder.end_document()
        builder.finalize(f"{folder}/{name}.idx")


@slow
def test_gpt2_reads_what_megatron_core_writes(token_files, tmp_path):
    (writer := PROCESSES.Process(target=write_with_megatron, args=[tmp_path])).start()  # importing it patches torch
    assert exit_codes([writer]) == [0]
    for name in "narrow", "wide":
        assert map_megatron(tmp_path / f"{name}.idx").tolist() == np.concatenate(ARTICLES).tolist()
    assert (tmp_path / "narrow.idx").read_bytes() == (token_files / "corpus.idx").read_bytes()


@pytest.mark.parametrize(("name", "at", "value", "named"), [
    ("corpus.idx", 3, 0, "corpus.idx, byte 0"), ("corpus.idx", 17, 7, "corpus.idx, byte 17"),
    ("corpus.idx", 54, 9, "corpus.idx, byte 54"), ("corpus.idx", 60, None, "corpus.idx ends at byte 60"),
    ("corpus.idx", 24, 1, "corpus.idx ends at byte 102"), ("corpus.bin", 100, None, "corpus.bin ends at byte 100"),
    ("all.tfrecord", 20, 0, "all.tfrecord, byte 0: .*checksum"), ("all.tfrecord", -9, None, r"byte 1\d\d: .*cut short"),
    ("all.tfrecord", 7, 99, "all.tfrecord, byte 0: .*length"), ("lists.pkl", 40, None, r"lists.pkl, byte \d+"),
])  # fmt: skip
def test_gpt2_a_cut_or_corrupt_token_file_is_refused_with_the_offset(token_files, tmp_path, name, at, value, named):
    shutil.copytree(token_files, tmp_path, dirs_exist_ok=True)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[:at] if value is None else data[:at] + bytes([value]) + data[at + 1 :])
    with pytest.raises(UserError, match=named):
        token_windows(tmp_path, "--data", tmp_path / name)


def test_gpt2_tfrecord_values_may_be_unpacked():
    def field(number, payload):
        return bytes([number * 8 + 2, len(payload)]) + payload

    example = field(1, field(1, field(1, b"input_ids") + field(2, field(3, b"\x08\x05\x08\xac\x02"))))
    from tfrecord.example_pb2 import Example

    assert example_ids(example) == Example.FromString(example).features.feature["input_ids"].int64_list.value


@settings(max_examples=200)
@given(st.sampled_from(["corpus.idx", "all.tfrecord", "resealed.tfrecord", "lists.pkl", "arrays.dat"]), st.data())
def test_gpt2_damaged_token_files_give_their_tokens_or_our_own_error(token_files, tmp_path_factory, name, data):
    from google.protobuf.message import DecodeError
    from tfrecord.example_pb2 import Example

    shutil.copy(token_files / "corpus.bin", folder := tmp_path_factory.mktemp("damaged"))
    if name == "resealed.tfrecord":  # with good checksums, so that the damage reaches the protobuf reader
        example = data.draw(mutated((token_files / "records/data_0.tfrecord").read_bytes()[12:-4]))
        pieces = len(example).to_bytes(8, "little"), example
        (folder / name).write_bytes(b"".join(piece + masked_crc(piece) for piece in pieces))
    else:
        (folder / name).write_bytes(data.draw(mutated((token_files / name).read_bytes())))
    flags = "--val-num 0", "--dataset pickle" * ("arrays" in name), "--data", folder / name
    try:
        train, _ = token_windows(folder, *flags)
    except UserError as error:
        assert str(folder) in str(error) or "too few" in str(error)
        return
    tokens = train.read(0, train.size).tolist()
    if name == "all.tfrecord":  # checksums leave only a cut between two records unnoticed
        assert tokens in [np.concatenate(ARTICLES[:count]).tolist() for count in (1, 2, 3)]
    elif name == "resealed.tfrecord":
        with contextlib.suppress(DecodeError):  # it also refuses damage to the features that we pass over
            assert tokens == Example.FromString(example).features.feature["input_ids"].int64_list.value
    elif name == "corpus.idx":
        assert tokens == np.concatenate(ARTICLES).tolist()
    else:  # it has just been seen to name nothing that runs code
        assert tokens == [token for article in pickle.loads((folder / name).read_bytes()) for token in article]


def test_gpt2_a_pickle_runs_no_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.pkl").write_bytes(pickle.dumps([[1, 2], Foreign()]))
    with pytest.raises(UserError, match=r"names posix\.mkdir"):
        token_windows(tmp_path, "--data a.pkl")
    assert not Path("ran").exists()


def test_gpt2_a_nanogpt_folder_brings_its_characters_and_its_split(text, tmp_path):
    letters = sorted(set(text.read_text()), reverse=True)
    ids = np.array([letters.index(letter) for letter in text.read_text()], "<u2")
    ids[:2000].tofile(tmp_path / "train.bin")
    ids[2000:].tofile(tmp_path / "val.bin")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(letters), "itos": dict(enumerate(letters))}))
    train_gpt2.main(words("--model tiny --n-layer 1 --data", tmp_path, "--out-dir", tmp_path / "out"))
    assert metric(tmp_path / "out", "tokens")[-1] == 1999 and len(metric(tmp_path / "out", "val_loss")) == 2
    assert stored_vocabulary(str(final(tmp_path / "out"))).tokenizer.decode(ids) == text.read_text()


@given(st.integers(2, 60), st.integers(1, 9), st.data())
def test_gpt2_a_sliding_window_scores_each_token_once(size, seq_len, data):
    stride = data.draw(st.integers(1, seq_len))
    windows = train_gpt2.Windows([("x", np.arange(size))], seq_len, 100, stride=stride, only_new=True)
    batch = windows.batch(list(range(len(windows))))
    assert batch.targets[batch.weights > 0].tolist() == list(range(1, size)) and batch.weights.any(1).all()


def test_gpt2_wikitext_perplexity_is_transformers_under_the_same_window(small_gpt2, tmp_path):
    from transformers import AutoModelForCausalLM

    raw = ' = = Tea = = \n Zoë \'s cat , a dog ( N in 1 @,@ 000 ) sees " rain " ; well @-@ fed . \n'
    (tmp_path / "wiki.txt").write_text(raw, encoding="utf-8")
    flags = "--eval-only --eval-task wikitext --stride 5 --dtype fp32 --val-data", tmp_path / "wiki.txt"
    train_gpt2.main(words("--model", small_gpt2, *flags, "--out-dir", tmp_path))
    tokens = torch.tensor(list(' == Tea ==\nZoë\'s cat, a dog (1 in 1,000) sees "rain"; well-fed.\n'.encode()))
    theirs, loss = AutoModelForCausalLM.from_pretrained(small_gpt2), 0
    for t in range(1, len(tokens)):  # each target, from the first window that reaches it
        start = 5 * max(0, math.ceil((t - 16) / 5))
        loss += F.cross_entropy(theirs(tokens[None, start:t]).logits[0, -1], tokens[t]).item()
    assert metric(tmp_path, "perplexity") == pytest.approx([math.exp(loss / (len(tokens) - 1))], rel=1e-4)
    assert metric(tmp_path, "word_perplexity") == pytest.approx([math.exp(loss / (len(raw.split())))], rel=1e-4)


def test_gpt2_lambada_accuracy_is_transformers(small_gpt2, tmp_path):
    from transformers import AutoModelForCausalLM

    passages = [
        "the cat",
        "a dog",
        "Zoë sees tea.\nthe cat likes rain.",
        "a dog sees tea.",
        "a dog sees hat",
        "the cab",
    ]
    flags = "--eval-only --eval-task lambada --dtype fp32 --val-data"
    data = write_rows(tmp_path / "lambada.jsonl", [{"text": passage} for passage in passages])
    train_gpt2.main(words("--model", small_gpt2, flags, data, "--out-dir", tmp_path))
    theirs, hits = AutoModelForCausalLM.from_pretrained(small_gpt2), []
    for passage in passages:
        tokens = torch.tensor(list(passage.encode()))[-17:]
        hits.append((theirs(tokens[None, :-1]).logits[0].argmax(1) == tokens[1:])[-len(passage.split()[-1]) - 1 :])
    last, whole = np.mean([hit[-1] for hit in hits]), np.mean([hit.all() for hit in hits])
    assert metric(tmp_path, "last_token_accuracy") == [last] and metric(tmp_path, "word_accuracy") == [whole]
    assert 0 < whole < last < 1


# ---- The loop --------------------------------------------------------------------------------------------------------


def test_gpt2_epochs_are_real_and_the_folder_is_as_documented(gpt2, text, tmp_path):
    train_gpt2.main(
        gpt2(tmp_path, "--steps 999 --epochs 2 --batch-size 50 --val-fraction 0 --save-every 1 --keep-last 2")
    )
    assert metric(tmp_path, "tokens")[-1] == 2 * (text.stat().st_size - 1)
    assert len(checkpoints(tmp_path)) == 2 and list(tmp_path.glob("samples/*.txt"))
    assert (tmp_path / "source" / "dist.py").read_bytes() == (ROOT / "dist.py").read_bytes()
    assert read_json(final(tmp_path) / "trainer_state.json")["format_version"] == 2


@pytest.mark.parametrize(("flags", "tolerance"), [
    ("--batch-size 1 --grad-accum 6", 1e-5), ("--loss-chunk 5", 1e-5), ("--recompute", 0), ("--keep-attention", 0),
    ("--recompute-layers 1", 0), ("--num-workers 0 --deterministic", 0), ("--doc-attention", 1e-5),
    ("--dtype bf16", 2e-2), ("--dtype fp16 --loss-scaling 1024", 3e-3), pytest.param("--compile", 1e-5, marks=slow),
])  # fmt: skip
def test_gpt2_speed_flags_leave_the_result_alone(gpt2, tmp_path, flags, tolerance):
    train_gpt2.main(gpt2(tmp_path / "plain"))
    train_gpt2.main(gpt2(tmp_path / "other", flags))
    assert_same_run(tmp_path / "other", tmp_path / "plain", tolerance)


@pytest.mark.parametrize(
    ("flags", "passes"),
    [
        ("", (1, 1)),
        ("--recompute", (2, 2)),
        ("--keep-attention", (2, 1)),
        ("--n-layer 3 --keep-attention-layers 1", (4, 3)),
        ("--n-layer 3 --recompute --keep-attention-layers 1", (6, 5)),
        ("--n-layer 3 --recompute-layers 0 --keep-attention-layers 1", (5, 4)),
    ],
)
def test_gpt2_recompute_repeats_what_it_says(flags, passes):
    args = train_gpt2.parse_args(words(flags))
    config = train_gpt2.Config("gpt2", 10, args.n_layer or 1, 2, 32, 8, 32)
    model = train_gpt2.build_model(config, {}, None, args, dist.Mesh())
    operators = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(str(operator))
            return operator(*args, **kwargs or {})

    with Recorder():
        model(train_gpt2.Windows([("x", np.arange(9))], 8, 10).batch([0])).backward()
    assert (
        operators.count("aten.gelu.default"),
        sum("attention" in op and "backward" not in op for op in operators),
    ) == passes


@pytest.mark.parametrize("arch", ["gpt2", "modern"])
def test_gpt2_compiles_as_one_graph(arch):
    config, args = train_gpt2.Config(arch, 10, 1, 2, 32, 8, 32), train_gpt2.parse_args([])
    model = train_gpt2.build_model(config, {}, None, args, dist.Mesh())
    batch = train_gpt2.Windows([("x", np.arange(9))], 8, 10, separator=4).batch([0])
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(batch), model(batch))


@pytest.mark.parametrize("flags", ["--optimizer muon --dtype fp16", "--optimizer adamw", "--optimizer lamb"])
def test_gpt2_quiet_steps_never_read_the_device(gpt2, tmp_path, monkeypatch, flags):
    """Meta tensors have no values, so reading one fails where a GPU would have made the host wait."""
    setup, log_step, quiet = dist.setup, dist.Run.log_step, []

    def log_quietly(run, *values):
        run.progress.step += 1  # step 1 always logs
        log_step(run, *values)
        quiet.append(values[0].device.type)
        if len(quiet) == 2:
            raise SystemExit

    monkeypatch.setattr(dist, "setup", lambda args: dataclasses.replace(setup(args), device=torch.device("meta")))
    monkeypatch.setattr(dist.Mesh, "autocast", lambda self: torch.autocast("cpu", enabled=False))
    for module in kernels, train_gpt2:
        monkeypatch.setattr(module, "compute_dtype", lambda x: x.dtype)
    monkeypatch.setattr(dist.Run, "eval_due", False)
    monkeypatch.setattr(dist.Run, "log_step", log_quietly)
    with pytest.raises(SystemExit):
        train_gpt2.main(gpt2(tmp_path, flags, "--log-every 100"))
    assert quiet == ["meta", "meta"]


def test_gpt2_fp16_halves_its_scale_on_overflow(gpt2, tmp_path, monkeypatch):
    poison(monkeypatch, range(1, 7), math.inf)
    train_gpt2.main(gpt2(tmp_path, "--dtype fp16 --steps 9"))
    updates, scale, *_ = load_file(final(tmp_path) / "optimizer.safetensors")["counters"]
    assert (updates, scale) == (3, 2**10) and metric(tmp_path, "val_loss")[1] < metric(tmp_path, "val_loss")[0]


def test_gpt2_a_loss_that_stays_nan_stops_the_run_and_spares_the_checkpoints(gpt2, tmp_path, monkeypatch, capsys):
    poison(monkeypatch, range(4, 100))
    assert "not finite" in refusal(capsys, train_gpt2, gpt2(tmp_path, "--steps 50 --save-every 3"))
    good, later = (load_file(tmp_path / f"checkpoint-{step}" / "model.safetensors") for step in (3, 6))
    assert_close(later, good, rtol=0, atol=0)
    assert metric(tmp_path, "grad_norm")[3:] == [None] * 4


@pytest.mark.parametrize(("flags", "named"), [
    ("--data missing.txt", "--data missing.txt"), ("--batch-size 0", "--batch-size"), ("--lr nan", "--lr"),
    ("--n-head 5", "--n-head 5"), ("--batch 4", "--batch"), ("--model ./nowhere", "--model ./nowhere"),
    ("--lora-rank 4", "--lora-rank"), ("--recompute-layers 2", "--recompute-layers"), ("--prompt hi", "random weights"),
    ("--data foreign.bin", "id 40000, but the model's vocabulary size is 257"), ("--data cut.bin", "cut.bin"),
    ("--data empty.txt", "empty.txt"), ("--data bad.jsonl", "bad.jsonl, row 3"), ("--data mixed.txt", "mixed.txt"),
    ("--tokenizer empty.txt", "--tokenizer"), ("--replication-factor 2", "--replication-factor"),
])  # fmt: skip
def test_gpt2_bad_input_gets_one_message_and_leaves_no_folder(gpt2, tmp_path, monkeypatch, capsys, flags, named):
    monkeypatch.chdir(tmp_path)
    np.array([1, 40000, 2], "<u2").tofile("foreign.bin")
    Path("cut.bin").write_bytes(shard_bytes([1, 2, 3])[:-2])
    Path("empty.txt").touch()
    Path("bad.jsonl").write_text('{"text": "fine"}\n{"body": "x"}\n{"text": \n')
    Path("mixed.txt").write_bytes("é ".encode() * 50_000 + b"\xe9 ")
    assert named in refusal(capsys, train_gpt2, gpt2(tmp_path / "out", flags)) and not (tmp_path / "out").exists()


def test_gpt2_one_bad_row_is_named_and_skipped(gpt2, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"text": "abc"}\n' * 5 + "oops\n" + '{"text": "abc"}\n' * 5)
    train_gpt2.main(gpt2(tmp_path / "out", "--epochs 1 --data", tmp_path / "a.jsonl"))
    assert "a.jsonl, row 6" in capsys.readouterr().err and metric(tmp_path / "out", "tokens") == [38]


def test_gpt2_a_character_model_names_a_character_it_lacks(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path, "--tokenizer char"))
    assert "no token for 'Q'" in refusal(capsys, train_gpt2, words("--model", tmp_path, "--prompt aQ"))


def test_gpt2_a_run_is_never_overwritten_or_resumed_as_something_else(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path))
    before = metric(tmp_path)
    assert "--resume" in refusal(capsys, train_gpt2, gpt2(tmp_path))
    assert "the model was" in refusal(capsys, train_gpt2, gpt2(tmp_path, "--resume --n-layer 3"))
    assert "--data was" in refusal(capsys, train_gpt2, gpt2(tmp_path, "--resume --data", Path(__file__)))
    with open(tmp_path / ".lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another run" in refusal(capsys, train_gpt2, gpt2(tmp_path, "--resume"))
    train_gpt2.main(gpt2(tmp_path, "--resume"))
    assert metric(tmp_path) == before


def test_gpt2_a_damaged_checkpoint_gives_way_to_the_one_before(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path / "whole", "--save-every 2"))
    shutil.copytree(tmp_path / "whole", tmp_path / "hurt")
    with open(final(tmp_path / "hurt") / "model.safetensors", "r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"rot")
    train_gpt2.main(gpt2(tmp_path / "hurt", "--resume"))
    assert "checkpoint-6 is damaged" in capsys.readouterr().err
    assert_same_run(tmp_path / "hurt", tmp_path / "whole")


def test_gpt2_faults_in_saving_and_validating_lose_nothing(gpt2, tmp_path, monkeypatch, capsys):
    train_gpt2.main(gpt2(tmp_path / "whole", "--eval-every 2"))
    argv, evaluate, calls = gpt2(tmp_path / "hurt", "--resume --save-every 2 --eval-every 2"), train_gpt2.evaluate, []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(train_gpt2, "evaluate", lambda *a: 1 / 0 if calls else calls.append(1) or evaluate(*a))
        train_gpt2.main(argv)
    with monkeypatch.context() as patch:
        patch.setattr(dist.Optimizer, "save", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        assert "No space left" in refusal(capsys, train_gpt2, argv)
    assert [path.name for path in (tmp_path / "hurt").glob("*checkpoint*")] == ["checkpoint-2"]
    train_gpt2.main(argv)
    assert_same_run(tmp_path / "hurt", tmp_path / "whole")


@slow
def test_gpt2_reports_reach_the_real_libraries(gpt2, tmp_path):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_gpt2.main(gpt2(tmp_path, "--report-to plot tensorboard wandb --tracker-name a-project"))
    wandb.teardown()
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(metric(tmp_path))
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    logged = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"a-project" in logged and str(metric(tmp_path)[-1]).encode() in logged


# ---- Ranks, kills and forks ------------------------------------------------------------------------------------------


@slow
def test_gpt2_sharding_in_bf16_follows_one_rank(gpt2, tmp_path):
    train_gpt2.main(gpt2(tmp_path / "one", "--dtype bf16 --optimizer muon"))
    run_ranks(2, train_gpt2, gpt2(tmp_path / "two", "--dtype bf16 --optimizer muon --shard full --batch-size 3"))
    assert_same_run(tmp_path / "two", tmp_path / "one", 2e-2)


@slow
@pytest.mark.parametrize("shard", ["none", "optimizer", "full"])
def test_gpt2_sigterm_saves_and_resuming_is_exact(gpt2, tmp_path, shard):
    flags = "--optimizer muon --dropout 0.1 --batch-size 3 --shard", shard
    run_ranks(2, train_gpt2, gpt2(tmp_path / "whole", *flags))
    stop_and_resume(train_gpt2, gpt2(tmp_path / "broken", *flags), step=3, ranks=2)
    assert (tmp_path / "broken" / "checkpoint-3").exists()
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def fail_on_last_rank(log):
    """A sabotage: the last rank alone meets bad data."""

    def refuse(*_):
        raise UserError("only here")

    if os.environ["RANK"] == "1":
        sys.stderr, train_gpt2.Windows.batch = log.open("w", buffering=1), refuse


@slow
def test_gpt2_an_error_on_one_rank_is_reported_before_the_others_fail(gpt2, tmp_path):
    ranks = start_ranks(2, train_gpt2, gpt2(tmp_path / "out"), functools.partial(fail_on_last_rank, tmp_path / "log"))
    ranks[0].join(120)  # torchrun would end the other rank at this moment
    assert "error: only here" in (tmp_path / "log").read_text() and exit_codes(ranks) == [1, 2]


def die_in_second_call(owner, name):
    """A sabotage: SIGKILL, just as this function is called for the second time."""
    owner, calls = pkgutil.resolve_name(owner), []
    function = getattr(owner, name)

    def dying(*args, **options):
        calls.append(1)
        return os.kill(os.getpid(), signal.SIGKILL) if len(calls) == 2 else function(*args, **options)

    setattr(owner, name, dying)


@slow
def test_gpt2_killed_at_any_moment_equals_the_unbroken_run(gpt2, tmp_path):
    flags = "--steps 300 --optimizer muon --dropout 0.1 --save-every 2 --eval-every 3 --keep-last 1 --resume"
    run_ranks(1, train_gpt2, gpt2(tmp_path / "whole", flags))
    argv, draw = gpt2(tmp_path / "broken", flags), random.Random(0)
    points = [
        ("dist.Optimizer", "save"),
        ("plaintrain.runs.folder", "publish"),
        ("plaintrain.checkpoints", "checkpoints"),
    ]
    for point in [*points, ("shutil", "rmtree")]:
        assert exit_codes(start_ranks(1, train_gpt2, argv, functools.partial(die_in_second_call, *point))) == [-9]
    for _ in range(20):
        (rank,), metrics = start_ranks(1, train_gpt2, argv), tmp_path / "broken" / "metrics.jsonl"
        written = metrics.stat().st_mtime_ns
        while rank.is_alive() and metrics.stat().st_mtime_ns == written:
            time.sleep(0.005)
        time.sleep(draw.uniform(0, 0.08))
        rank.kill()
        rank.join()
        assert rank.exitcode == -9
    assert exit_codes(start_ranks(1, train_gpt2, argv, functools.partial(signal_at_step, 299, signal.SIGINT))) == [130]
    run_ranks(1, train_gpt2, argv)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@slow
def test_gpt2_a_runs_source_is_a_fork_that_needs_no_triton_and_spares_transformers(gpt2, tmp_path):
    train_gpt2.main(gpt2(tmp_path / "run", "--steps 1"))
    shutil.copytree(tmp_path / "run/source", tmp_path, dirs_exist_ok=True)
    assert {path.name for path in tmp_path.glob("*.py")} == {"train_gpt2.py", "dist.py", "kernels.py"}
    script = "import sys; sys.modules['triton'] = None; import train_gpt2; train_gpt2.main(['--steps', '20'])"
    script += "; import transformers, glob; transformers.AutoModelForCausalLM.from_pretrained(*glob.glob('out/*/ch*'))"
    assert "this is a demo" in python(["-c", script], cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    first, last = metric(next(tmp_path.glob("out/*")), "val_loss")
    assert last < first - 1
