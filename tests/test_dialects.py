"""Other trainers' conversations are read as they are meant, and nothing in a row vanishes unsaid."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from test_rows import store
from tokenizers import Tokenizer
from torch.testing import assert_close

import train_vlm
from plaintrain.messages import UserError
from plaintrain.shared_flags import context_of
from plaintrain.vlm.rewards import exact_reward
from plaintrain.vlm.sample_cache import cached_samples

from helpers import metric, open_vlm, refusal, their_vlm, their_vlm_inputs, vlm_samples, words, write_rows


def user_says(content, **more):
    return {"role": "user", "content": content, **more}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def talk(*texts, **more):
    return {"messages": [[user_says, reply][n % 2](text) for n, text in enumerate(texts)], **more}


@pytest.fixture
def read_back(tiny_vlm, chats, tmp_path):
    """(rows, flags) -> their samples."""

    def read(listed, flags="", kind="jsonl"):
        ours = open_vlm(tiny_vlm, flags, "--data-folder", chats.parent, "--cache-dir", tmp_path)
        return vlm_samples(ours, store(tmp_path / "a", listed, kind))

    return read


def meaning(sample):
    media = [(media.frames, [file.read_bytes() for file in media.files]) for media in sample.media]
    return sample.tokens.tolist(), sample.trained.tolist(), media, sample.rejected and meaning(sample.rejected)


def trained_text(sample):
    return bytes(token for token in sample.tokens[sample.trained > 0].tolist() if token < 256).decode().split()


WIDE = {"image": "wide.png"}
TYPED = [{"type": "image", "text": None}, {"type": "text", "text": "Q"}]
SAME_AS = {  # name: (a row, the same in the plainest form)
    "cauldron": (
        {"images": ["wide.png"], "texts": [{"user": "Q", "assistant": "A", "source": "x"}] * 2},
        talk("Q", "A", "Q", "A", **WIDE),
    ),
    "query": ({"images": ["wide.png"], "query": "Q", "response": "A"}, talk("Q", "A", **WIDE)),
    "problem": ({"problem": "Q", "answer": "A"} | WIDE, talk("Q", "A", **WIDE)),
    "history": ({"instruction": "R", "output": "B", "history": [["Q", "A"]]}, talk("Q", "A", "R", "B")),
    "completion": ({"prompt": "Q", "completion": "A"}, talk("Q", "A")),
    "completion turns": ({"prompt": [user_says(TYPED)], "completion": [reply("A")]} | WIDE, talk("Q", "A", **WIDE)),
    "typed value": (talk([{"type": "text", "value": "Q"}], [{"type": "text", "value": "A"}]), talk("Q", "A")),
    "nan": ({"instruction": "Q", "input": math.nan, "output": "A", "system": math.nan}, talk("Q", "A")),
    "null": (talk("Q", "A", conversations=None, image=None), talk("Q", "A")),
    "arrow picture": (talk("Q", "A", image={"bytes": None, "path": "wide.png"}), talk("Q", "A", **WIDE)),
    "caption": ({"text": "A", "id": "cat-7", "width": 60} | WIDE, talk("What is this?", "A", **WIDE)),
    "html": (talk('Is <img alt="it" src="wide.png" /> red?', "A"), talk("Is <image> red?", "A", **WIDE)),
    "markdown": (
        {"question": 'Is ![it](wide.png "Fig. 1") red?', "answer": "A"} | WIDE,
        talk("Is <image> red?", "A", **WIDE),
    ),
    "dpo swift": (talk("Q", "A", rejected_response="B"), {"prompt": "Q", "chosen": "A", "rejected": "B"}),
    "dpo query": ({"query": "Q", "response": "A", "rejected_response": "B"}, talk("Q", chosen="A", rejected="B")),
}


@pytest.mark.parametrize("name", SAME_AS)
def test_dialects_each_gives_the_plain_forms_sample(read_back, name):
    theirs, plain = read_back(SAME_AS[name], "--stage dpo" if "dpo" in name else "")
    assert meaning(theirs) == meaning(plain)


def test_dialects_finevisions_pictures_lie_inside_its_parquet(read_back, chats, capsys):
    pictures = [{"bytes": (chats.parent / name).read_bytes(), "path": None} for name in ("wide.png", "tall.png")]
    texts = [{"user": "Q", "assistant": "A"}]
    listed = [{"images": some, "texts": texts, "relevance_ratings": [5], "source": "x"} for some in (pictures, [])]
    found = read_back(listed, kind="parquet")
    assert re.findall("are not used: (.*?)\\. ", capsys.readouterr().err) == ["relevance_ratings, source"]
    plain = read_back([talk("Q", "A", images=["wide.png", "tall.png"]), talk("Q", "A")])
    assert list(map(meaning, found)) == list(map(meaning, plain))


def test_dialects_a_list_of_frames_is_the_video_that_their_folder_is(read_back, chats, tmp_path):
    (tmp_path / "frames").mkdir()
    for number, name in enumerate(["wide.png", "tall.png"]):
        shutil.copy(chats.parent / name, tmp_path / f"frames/{number}.png")
    forms = [
        {"video": str(tmp_path / "frames")},
        {"videos": [["wide.png", "tall.png"]]},
        {"video": ["wide.png", "tall.png"]},
    ]
    folder, *lists = map(meaning, read_back([talk("<video>Q", "A", **form) for form in forms]))
    assert lists == [folder, folder]


@pytest.mark.parametrize("off", [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": False}])
def test_dialects_a_turn_of_no_weight_is_not_trained(read_back, off):
    turns = [user_says("2+2?"), reply("5", **off), user_says("Again."), reply("4")]
    marked, in_prompt = read_back(
        [{"messages": turns}, {"prompt": talk("2+2?", "5", "Again.")["messages"], "completion": "4"}]
    )
    assert trained_text(marked) == ["4"] and meaning(marked) == meaning(in_prompt)


def test_dialects_a_turns_weight_scales_its_tokens_loss(vlm, tiny_vlm, read_back, tmp_path):
    row = {"messages": [user_says("Q"), reply("abc", weight=0.25), user_says("R"), reply("de")]}
    (sample,) = read_back([talk("Q", "abc", "R", "de")])
    inputs = their_vlm_inputs(sample)
    logits = their_vlm(tiny_vlm)(**inputs).logits[0, :-1]
    losses = torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, 1:], reduction="none")[sample.trained[1:]]
    weights = torch.tensor([0.25] * 5 + [1] * 4)  # with a space before each answer, and its end
    train_vlm.main(vlm(tmp_path / "out", "--steps 1 --batch-size 1 --data", write_rows(tmp_path / "w.jsonl", [row])))
    assert metric(tmp_path / "out") == pytest.approx([(losses @ weights / weights.sum()).item()], rel=1e-5)


CALL = [{"type": "function", "function": {"name": "tide", "arguments": "{}"}}]
UNFIT = [
    ({"messages": [user_says("Q"), reply("", tool_calls=CALL)]}, "", "calls a tool"),
    ({"messages": [user_says("Q"), reply(None, tool_calls=CALL)]}, "", "calls a tool"),
    ({"messages": [user_says("Q"), reply("Looking.", tool_calls=CALL)]}, "", "calls a tool"),
    (talk("Q", chosen=reply("", tool_calls=CALL), rejected=reply("Noon.")), "--stage dpo", "calls a tool"),
    ({"messages": [user_says("Q"), {"role": "tool", "content": "9"}, reply("A")]}, "", "unknown role 'tool'"),
    (talk("2+2?", "5", label=False), "", "labelled bad"),
    (talk("Hi", "Hello.", "2+2?", chosen="4", rejected="5"), "", "use --stage dpo"),
    (talk("2+2?", "4", rejected_response="5"), "", "use --stage dpo"),
    (talk("<audio>Which bird?", "A wren.", audios=["a.wav"]), "", "has audio"),
    (talk([{"type": "audio", "audio": "a.wav"}], "A wren."), "", "audio"),
    ({"instruction": "Name a nut.", "output": math.nan}, "", 'has a question, but no "answer"'),
    ({"ask": "How many?", "answer": "4"} | WIDE, "", "--columns question=ask"),
    ({"caption": ["A cat.", "A pet."]} | WIDE, "", "a list of 2 texts"),
    (talk("Q", ["A cat.", "A pet."]), "", "a list of 2 texts"),
    ({"question": "Where?", "answer": [10, 20, 30, 40]} | WIDE, "", "a list of 4 texts"),
    ({"messages": [user_says("Q"), reply("A", weight="high")]}, "", "a turn's weight should be"),
]


@pytest.mark.parametrize(("row", "flags", "reason"), UNFIT)
def test_dialects_a_row_that_would_teach_something_else_is_named_and_skipped(read_back, capsys, row, flags, reason):
    good = talk("Q", chosen="A", rejected="B") if flags else talk("Q", "A", label=True)
    assert [sample.where[-5:] for sample in read_back([row, good], flags)] == ["row 2"]
    assert re.search(f"row 1: .*{reason}", capsys.readouterr().err)
    with pytest.raises(UserError, match=reason):
        read_back([row], flags)


def test_dialects_unused_fields_are_named_once_at_each_start_and_by_preview(vlm, tmp_path, capsys):
    row = {"messages": [user_says("Q", name="Max"), reply("A")], "tools": CALL, "notes": "", "score": 3}
    data = write_rows(tmp_path / "a.jsonl", [row] * 4)
    for start in "cold", "warm", "--preview":
        train_vlm.main(vlm(tmp_path / start, "--steps 1 --data", data, "--val-data", data, start * ("-" in start)))
        assert re.findall("are not used: (.*?)\\. ", capsys.readouterr().err) == ["messages.name, score, tools"]


# ---- Added tokens ----------------------------------------------------------------------------------------------------

TAGS = [f"<tag_{letter}>" for letter in "abcde"]


def with_tags(tiny_vlm, folder, special=False, resize=True):
    folder.mkdir()
    tokenizer = Tokenizer.from_file(str(tiny_vlm / "tokenizer.json"))
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(tiny_vlm / "preprocessor_config.json", folder)
    model = their_vlm(tiny_vlm)
    if resize:
        model.resize_token_embeddings(tokenizer.get_vocab_size(), mean_resizing=False)
    return model, tokenizer


@pytest.mark.parametrize("special", [True, False])
def test_dialects_an_added_token_is_one_token_and_the_layouts_own_stay_text(tiny_vlm, tmp_path, special):
    model, tokenizer = with_tags(tiny_vlm, tmp_path / "model", special)
    model.save_pretrained(tmp_path / "model")
    data = write_rows(tmp_path / "a.jsonl", [talk("Q", "<tag_e><end_of_utterance>")])
    (sample,) = vlm_samples(open_vlm(tmp_path / "model"), data)
    expected = [
        32,
        tokenizer.token_to_id("<tag_e>"),
        *b"<end_of_utterance>",
        tokenizer.token_to_id("<end_of_utterance>"),
    ]
    assert np.array_equal(sample.tokens[sample.trained], expected)


def test_dialects_a_token_that_the_model_lacks_is_named(vlm, tiny_vlm, tmp_path, capsys):
    with_tags(tiny_vlm, tmp_path / "model", resize=False)[0].save_pretrained(tmp_path / "model")
    data = write_rows(tmp_path / "a.jsonl", [talk("Q", "<tag_e>")])
    assert "the token <tag_e>" in refusal(
        capsys, train_vlm, vlm(tmp_path / "out", "--model", tmp_path / "model", "--data", data)
    )


def test_dialects_an_adapter_that_resized_its_base_merges_as_peft_merges_it(tiny_vlm, tmp_path):
    from peft import LoraConfig, get_peft_model

    model, _ = with_tags(tiny_vlm, tmp_path / "adapter")
    config = LoraConfig(
        r=2, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"], init_lora_weights=False
    )
    adapted = get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "adapter")
    train_vlm.main(words("--merge --dtype fp32 --model", tmp_path / "adapter", "--out-dir", tmp_path / "merged"))
    assert load_file(tmp_path / "merged/model.safetensors")["lm_head.weight"].shape == (303, 24)
    assert_close(their_vlm(tmp_path / "merged").state_dict(), adapted.merge_and_unload().state_dict())


def picture(name):
    return {"type": "image", "image": name}


@pytest.mark.parametrize("row, names", [
    (talk([picture("wide.png"), {"type": "text", "text": "Q"}], "A", images=["wide.png"]), ["wide.png", "Q"]),
    (talk("Picture 1: <img>wide.png</img>Q", "A"), ["Picture 1:", "wide.png", "Q"]),
    ({"question": "<image 2> or <image 1>", "answer": "A", "image_1": "wide.png", "image_2": "tall.png"},
     ["tall.png", "or", "wide.png"]),
    (talk("<image_2> or <image_1>", "A", images=["wide.png", "tall.png"]), ["tall.png", "or", "wide.png"]),
    (talk("<|image_1|>Q<|image_1|>", "A", image="wide.png"), ["wide.png", "Q", "wide.png"]),
    (talk("Q<|vision_start|><|image_pad|><|vision_end|>", "A", image="wide.png"), ["Q", "wide.png"]),
    (talk("Q(<image>./</image>)", "A", image="wide.png"), ["Q", "wide.png"]),
    (talk([{"type": "image", "index": n} for n in (1, 0)], "A", images=["wide.png", "tall.png"]),
     ["tall.png", "wide.png"]),
    (talk([picture("./wide.png")], "A", images=["wide.png"]), ["wide.png"]),
])  # fmt: skip
def test_dialects_each_tag_is_its_own_picture_once(read_back, row, names):
    text = "".join("<image>" if name.endswith(".png") else name for name in names)
    plain = talk(text, "A", images=[name for name in names if name.endswith(".png")])
    assert meaning(read_back([row])[0]) == meaning(read_back([plain])[0])


@pytest.mark.parametrize("row, flags, message", [
    (talk("Q", "A", rejected_response=["B", "C"]), "--stage dpo", "list of 2 texts"),
    ({"prompt": "Q", "chosen": "A", "rejected": [{"role": "assistant", "content": "B"}] * 2}, "--stage dpo", "of 2"),
    (talk("Q", "A", image="wide.png", image2="tall.png"), "", "never see"),
    (talk("<image 3>", "A", images=["wide.png"]), "", "tag for image 3"),
    ({"question": "Which?", "answer": "B", "choices": ["rain", "tea"]}, "", 'never see its "choices"'),
    ({"question": "Who?", "answer": "Zoë", "context": "Zoë came."}, "", 'never see its "context"'),
    (talk([{"type": "video", "video": "clip.mp4", "video_start": 2, "video_end": 3}], "A"), "", "video_start"),
    (talk("<video>Q", "A", video="clip.mp4", start_time=2), "", "start_time"),
])  # fmt: skip
def test_dialects_a_row_that_would_teach_something_else_is_refused(read_back, row, flags, message):
    with pytest.raises(UserError, match=message):
        read_back([row], flags)


def test_dialects_a_class_label_is_its_name(tiny_vlm, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    features = {"answer": {"names": ["blue", "red"], "_type": "ClassLabel"}}
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"question": ["Q", "Q"], "answer": [1, 0]}, metadata=notes), tmp_path / "a.parquet")
    assert list(map(trained_text, vlm_samples(open_vlm(tiny_vlm), tmp_path / "a.parquet"))) == [["red"], ["blue"]]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_dialects_a_class_label_may_be_named_only_by_the_card(tiny_vlm, tmp_path, kind):
    (tmp_path / "data").mkdir()
    data = store(tmp_path / "data/train", [{"question": "Q", "label": 1}, {"question": "Q", "label": 0}], kind)
    ours = open_vlm(tiny_vlm, "--columns answer=label --cache-dir", tmp_path / ".cache")
    for names, right in ("{'0': blue, '1': red}", [["red"], ["blue"]]), ("['1', '2']", [["2"], ["1"]]):
        config = "- {config_name: %s, features: [{name: label, dtype: {class_label: {names: %s}}}]}\n"
        configs = config % ("fine", "[cat, dog]") + config % ("default", names)
        (tmp_path / "README.md").write_text(f"---\ndataset_info:\n{configs}---\n")
        with context_of(ours.args):
            assert list(map(trained_text, cached_samples(data, "--data", ours.chat, ours.args))) == right


def test_dialects_a_tagged_picture_that_arrives_later_is_noticed(tiny_vlm, chats, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [talk("![](late.png)Q", "A")])
    ours = open_vlm(tiny_vlm, "--cache-dir", tmp_path / ".cache")
    assert not cached_samples(data, "--data", ours.chat, ours.args)[0].media
    shutil.copy(chats.parent / "wide.png", tmp_path / "late.png")
    assert cached_samples(data, "--data", ours.chat, ours.args)[0].media


def test_dialects_html_stays_text_in_an_answer_and_where_it_names_no_file(read_back):
    (sample,) = read_back([talk('Mend <img src="logo.png">', '<img src="wide.png">')])
    text = bytes(token for token in sample.tokens.tolist() if token < 256).decode()
    assert not sample.media and 'Mend <img src="logo.png">' in text and '<img src="wide.png">' in text


@given(st.recursive(st.sampled_from(["2", "x", r"\{"]), lambda x: st.tuples(x, x).map(r"\frac{%s}{%s}".__mod__)))
def test_dialects_a_boxed_answer_is_found_at_any_depth(formula):
    said = rf"Not \boxed{{0}}, but \boxed{{{formula}}}, I think {{sic}}."
    assert exact_reward(said, {"answer": formula}) == 1 and exact_reward(said, {"answer": "0"}) == 0
