"""A run that is stated in tokens, on many shards and ranks."""

import functools
import os
import shutil
import signal
import time

import filelock
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_corpus import streams
from test_rows import store

import train_gpt2
from plaintrain import cli, runs
from plaintrain.checkpoints import checkpoints, stored_state
from plaintrain.gpt2 import token_cache
from plaintrain.gpt2.vocabularies import byte_vocabulary, stored_vocabulary
from plaintrain.runs.progress import Progress

from helpers import PROCESSES, ROOT, assert_same_run, exit_codes, hub, metric, refusal, run_ranks, slow, words


@pytest.fixture
def shards(text, tmp_path):
    lines = text.read_text().splitlines()
    for number in range(5):
        store(tmp_path / "web" / f"{number:03}", [{"text": line} for line in lines[number::5]], "parquet")
    return tmp_path / "web"


def without(argv, *flags):
    for flag in flags:
        argv = argv[: argv.index(flag)] + argv[argv.index(flag) + 2 :]
    return argv


@given(st.integers(1, 10**6), st.sampled_from(["", "k", "K", "M", "b", "B"]))
def test_long_runs_counts_read_as_people_write_them(number, unit):
    scale = 1000 ** " kmb".index(unit.lower() or " ")
    assert cli.large_count(f"{number}{unit}") == cli.large_count(f"{number * scale:,}") == number * scale
    assert cli.large_count(f"{number}.5k") == cli.large_count(f"{number}.5e3") == 1000 * number + 500


def test_long_runs_tokens_give_the_run_that_steps_and_batches_do(gpt2, tmp_path, capsys):
    train_gpt2.main(gpt2(tmp_path / "steps", "--batch-size 7"))
    train_gpt2.main(without(gpt2(tmp_path / "tokens", "--tokens 672 --batch-tokens 112 --batch-size 3"), "--steps"))
    assert_same_run(tmp_path / "tokens", tmp_path / "steps", 1e-4)
    assert "such as 96 or 112" in refusal(capsys, train_gpt2, gpt2(tmp_path / "out", "--batch-tokens 100"))
    assert "not a whole number" in refusal(capsys, train_gpt2, gpt2(tmp_path / "out", "--tokens 1,5B"))


def test_long_runs_a_branch_on_other_data_counts_its_tokens_from_the_trunks_start(gpt2, tmp_path):
    train_gpt2.main(without(gpt2(tmp_path / "trunk", "--tokens 384 --save-every 2"), "--steps"))
    (tmp_path / "other.txt").write_text("Sixteen letters." * 99 + "!")
    flags = "--data", tmp_path / "other.txt", "--val-fraction 0 --out-dir", tmp_path / "branch"
    assert train_gpt2.main(words("--resume-from", tmp_path / "trunk/checkpoint-2", *flags)).checkpoint.name[-1] == "4"
    longer = train_gpt2.main(words("--resume --tokens 480 --out-dir", tmp_path / "branch"))
    assert (
        metric(longer.folder, "tokens") == [288, 384, 480]
        and stored_state(longer.checkpoint)["budget"]["tokens"] == 480
    )


@slow
@pytest.mark.parametrize("number", [0, 1])
def test_long_runs_the_readmes_recipes_give_the_same_losses_on_three_ranks(shards, tmp_path, number):
    store(shards / "005", [{"text": f"Page {page}, which is like no other."} for page in range(9)], "parquet")
    readme = (ROOT / "README.md").read_text().replace("\\\n", "")
    recipe = [line for line in readme.splitlines() if "--batch-tokens" in line and "torchrun" in line][number]
    flags = words(recipe.partition("train_gpt2.py")[2], "--data", shards, "--cache-dir", tmp_path)
    flags += words("--n-layer 2 --n-embd 48 --seq-len 16 --tokenizer byte --tokens 0.6k --batch-tokens 128")
    flags += words("--dtype fp32 --log-every 1 --max-new-tokens 2 --warmup-steps 2 --out-dir")
    run_ranks(3, train_gpt2, [*flags, str(tmp_path / "three")])
    train_gpt2.main([*flags, str(tmp_path / "one")])
    assert_same_run(tmp_path / "three", tmp_path / "one", 1e-4)
    assert len(metric(tmp_path / "one", "val_loss")) == 2
    assert metric(tmp_path / "one", "tokens")[-1] == 38 * 16  # whole windows


@pytest.mark.parametrize("steps, count", [(400, 1), (2000, 4), (19_074, 20), (104_309, 20)])
def test_long_runs_validate_and_save_about_twenty_times(steps, count):
    progress = Progress(train_gpt2.parse_args(words("--steps", steps)), 10**9, 8, {})
    due = []
    while progress.step < steps:
        progress.advance(mid_round=False)
        due.append((progress.eval_due, progress.save_due))
    assert due.count((True, True)) == count == steps - due.count((False, False))


def test_long_runs_also_save_by_the_clock(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "MOST_UNSAVED", 0)
    for name, flags, count in ("usual", "", 6), ("typed", "--save-every 4", 2):
        train_gpt2.main(gpt2(tmp_path / name, "--keep-last 0", flags))
        assert len(checkpoints(tmp_path / name)) == count


def test_long_runs_training_validates_on_the_first_tokens_of_a_large_set(tmp_path):
    tokens = np.arange(11 * 2**20).astype("<u2")
    tokens.tofile(tmp_path / "val.bin")
    tokens[:99].tofile(tmp_path / "a.bin")
    for flags, size in {"": 10 * 2**20 + 1, "--val-num 3": 25, "--eval-only --model x": len(tokens)}.items():
        _, val = streams(tmp_path, "--data", tmp_path / "a.bin", "--val-data", tmp_path / "val.bin", flags)
        assert len(val) == size and val[:25] == list(range(25))


# ---- Tokenising ------------------------------------------------------------------------------------------------------


@slow
@settings(max_examples=300)
@given(st.lists(st.text() | st.sampled_from(["<|endoftext|>", " ", "\n", "'s", "'LL", "  ", "12", "\x85", "\x1c"])))
def test_long_runs_tiktoken_gives_the_ids_of_the_tokenizers_library(pieces):
    vocabulary = gpt2_vocabulary()
    assert [vocabulary.fast_encode("".join(pieces)).tolist()] == vocabulary.encode_parts([("", "".join(pieces))])


@functools.cache
def gpt2_vocabulary():
    return stored_vocabulary(str(hub("openai-community/gpt2")))


@slow
def test_long_runs_tiktoken_agrees_on_every_character_and_is_only_for_gpt2s_own_tokenizer():
    letters = (chr(code) for code in range(0x32000) if not 0xD800 <= code < 0xE000)
    for text in "".join(f"a{x}1{x}. {x}\n" for x in letters), " " * 2_000_000 + "a":
        assert [gpt2_vocabulary().fast_encode(text).tolist()] == gpt2_vocabulary().encode_parts([("", text)])
    spaced = gpt2_vocabulary.__wrapped__()
    spaced.tokenizer.pre_tokenizer.add_prefix_space = True
    assert spaced.fast_encode is None and byte_vocabulary().fast_encode is None


def entries(cache):
    return {file: file.stat().st_ino for file in cache.glob("**/tokens/*.bin")}


def test_long_runs_a_new_shard_costs_only_itself_and_the_tokens_are_those_of_one_file(shards, text, tmp_path):
    lines = text.read_text().splitlines()
    train, _ = streams(tmp_path, "--val-fraction 0 --data", shards)
    assert train == [x for n in range(5) for line in lines[n::5] for x in [256, *line.encode()]][1:]
    before = entries(tmp_path)
    store(shards / "002b", [{"text": "More."}], "parquet")
    store(shards / "002c", [], "jsonl")
    assert len(streams(tmp_path, "--val-fraction 0 --data", shards)[0]) == len(train) + 6
    assert len(before) == 5 and before.items() < entries(tmp_path).items() and len(entries(tmp_path)) == 7


def test_long_runs_a_stale_shard_is_first_tried_without_waiting(shards, tmp_path, monkeypatch):
    folder = shutil.copytree(shards, tmp_path / "copy")
    streams(tmp_path, "--data", folder)
    min(folder.iterdir()).touch()
    timeouts = []
    acquire = filelock.BaseFileLock.acquire

    def noting(lock, *args, **options):
        timeouts.append(lock.timeout)
        return acquire(lock, *args, **options)

    monkeypatch.setattr(filelock.BaseFileLock, "acquire", noting)
    streams(tmp_path, "--data", folder)
    assert timeouts.count(0) == 1  # so that ranks share such files out, and do not queue for each


def test_long_runs_the_skip_limit_holds_for_all_shards_together(gpt2, shards, tmp_path, capsys):
    store(shards / "bad-0", [{"id": 1}], "jsonl")
    train_gpt2.main(gpt2(tmp_path / "one", "--steps 1 --data", shards))
    store(shards / "bad-1", [{"text": "Fine."}, {"id": 1}], "jsonl")
    assert "2 of 153 samples" in refusal(capsys, train_gpt2, gpt2(tmp_path / "two", "--data", shards))


def test_long_runs_very_many_small_files_share_entries(tmp_path):
    files = [tmp_path / f"{number}.txt" for number in range(1500)]
    for file in files:
        file.write_text("a")
    bundles = token_cache.bundles_of(files)
    assert [file for bundle in bundles for file in bundle] == files and 5 < len(bundles) < 40
    assert sum(bundle not in bundles for bundle in token_cache.bundles_of(files[:700] + files[701:])) == 1


def tokenize_slowly(folder, shards, barrier, is_fatal):
    @token_cache.file_by_file
    def slowly(files, limit):
        with open(os.environ["LOG"], "a") as file:
            print(os.getpid(), files[0].name, file=file)
        time.sleep(0.5)
        if os.environ["IS_FATAL"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return documents(files, limit)

    documents, train_gpt2.documents = train_gpt2.documents, slowly
    os.environ.update(LOG=str(folder / "log"), IS_FATAL="yes" * is_fatal)
    barrier.wait()
    streams(folder, "--data", shards)


@slow
def test_long_runs_processes_share_the_shards_and_take_over_from_a_dead_one(shards, tmp_path):
    barrier = PROCESSES.Barrier(3)
    processes = [PROCESSES.Process(target=tokenize_slowly, args=[tmp_path, shards, barrier, n == 0]) for n in range(3)]
    for process in processes:
        process.start()
    assert exit_codes(processes) == [-signal.SIGKILL, 0, 0]
    workers, names = zip(*map(str.split, (tmp_path / "log").read_text().splitlines()), strict=True)
    assert len(set(workers)) == 3 and len(set(names)) == 5 and len(names) == 6
