"""A model, adapter or tokenizer means here what it means in transformers and peft, or is refused by name."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import train_cogvideox as cog
import train_gpt2
import train_vlm
from plaintrain import sources
from plaintrain.gpt2.vocabularies import byte_vocabulary
from plaintrain.reading import read_json, write_json

from helpers import final, llava, metric, open_vlm, refusal, their_vlm, their_vlm_inputs, vlm_samples, words, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about layers that are tied or transposed
TEMPLATE = "{% for m in messages %}{{ m.content }}<turn>{% endfor %}"


def edit_json(path, **changes):
    write_json(path, read_json(path) | changes)


def tokenizer_with(*special):
    tokenizer = json.loads(byte_vocabulary().tokenizer.to_str()) | {"added_tokens": []}
    tokenizer = type(byte_vocabulary().tokenizer).from_str(json.dumps(tokenizer))
    tokenizer.add_special_tokens(list(special))
    return tokenizer


@pytest.fixture(scope="module")
def chat_gpt2(scratch):
    """With its own pad and start tokens, two that stop it, and a chat template."""
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    torch.manual_seed(0)
    shape = {"vocab_size": 260, "n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 16, "initializer_range": 0.3}
    model = GPT2LMHeadModel(GPT2Config(**shape, pad_token_id=256, bos_token_id=257, eos_token_id=258))
    model.generation_config.eos_token_id = [258, 259]
    model.save_pretrained(folder := scratch / "chat-gpt2")
    named = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    tokenizer = tokenizer_with(*named.values(), "<turn>")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **named).save_pretrained(folder)
    return folder


@pytest.fixture
def tune(tmp_path):
    (tmp_path / "a.txt").write_text("the cat sees tea.")  # one window
    flags = words("--dtype fp32 --data", tmp_path / "a.txt", "--val-data", tmp_path / "a.txt", "--cache-dir", tmp_path)
    return lambda model, out, *more: words(flags, "--model", model, "--out-dir", tmp_path / out, *more)


def their_loss(base, adapter=None):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    tokens = torch.tensor(list(b"the cat sees tea."))
    return pytest.approx(F.cross_entropy(model.eval()(tokens[None, :-1]).logits[0], tokens[1:]).item(), rel=1e-4)


def save_adapter(base, folder, save_embedding_layers="auto", **options):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    options = {"r": 2, "target_modules": ["c_attn"], "task_type": "CAUSAL_LM"} | options
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or (save_embedding_layers is True and "wte" in name):
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


@pytest.mark.parametrize("options", [
    {"target_modules": ["wte"]}, {"target_modules": ["wte", "wpe", "c_proj"], "use_rslora": True},
    {"target_modules": "all-linear", "use_dora": True, "bias": "lora_only"},
    {"rank_pattern": {"h.0.attn.c_attn": 3}, "alpha_pattern": {"^transformer.h.1.attn.c_attn": 3}, "bias": "all"},
    {"layers_to_transform": [1], "modules_to_save": ["ln_f", "wpe"]}, {"save_embedding_layers": True},
    {"target_modules": ["wte"], "save_embedding_layers": True}, {"init_lora_weights": "nora"},
    {"init_lora_weights": "orthogonal"},
], ids=str)  # fmt: skip
def test_exchange_pefts_adapters_score_the_same_here_and_there_again(chat_gpt2, tune, tmp_path, options):
    adapter = save_adapter(chat_gpt2, tmp_path / "adapter", **options)
    train_gpt2.main(tune(adapter, "out", "--steps 2 --lr 0.05 --max-new-tokens 0"))
    before, after = metric(tmp_path / "out", "val_loss")
    assert before == their_loss(chat_gpt2, adapter) and after == their_loss(chat_gpt2, final(tmp_path / "out"))


@pytest.mark.parametrize(("options", "name"), [
    ({"modules_to_save": ["lm_head"]}, "lm_head"), ({"target_modules": ["lm_head"]}, "lm_head"),
    ({"modules_to_save": ["wte"]}, "lm_head"), ({"lora_bias": True}, "lora_bias"),
    ({"target_modules": ["wte"], "ensure_weight_tying": True}, "ensure_weight_tying"),
    ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"), ({"init_lora_weights": "mica"}, "mica"),
    ({"trainable_token_indices": [1]}, "trainable_token_indices"),
    ({"modules_to_save": ["lm_head"], "ensure_weight_tying": True}, "wte in modules_to_save"),
    ({"target_modules": [], "target_parameters": ["attn.c_proj.weight"]}, "target_parameters"),
], ids=str)  # fmt: skip
def test_exchange_adapters_that_would_differ_are_refused(chat_gpt2, tune, tmp_path, capsys, options, name):
    adapter = save_adapter(chat_gpt2, tmp_path / "adapter", **options)
    assert name in refusal(capsys, train_gpt2, tune(adapter, "out"))


def test_exchange_every_setting_of_pefts_is_honoured_or_refused_when_it_is_on():
    from peft import LoraConfig

    usual = json.loads(json.dumps(LoraConfig().to_dict()))
    assert sources.stored_adapter(usual, {}, Path())["r"] == 8
    known = {*sources.HONOURED.split(), *sources.HARMLESS.split(), *sources.LAYER_CHOOSERS}
    for name in ({field.name for field in dataclasses.fields(LoraConfig)} - known) | {"next_years_option"}:
        with pytest.raises(sources.UserError, match=name):
            sources.stored_adapter(usual | {name: "on"}, {}, Path())


def test_exchange_our_adapter_on_the_tied_table_scores_the_same_in_peft(chat_gpt2, tune, tmp_path, capsys):
    train_gpt2.main(tune(chat_gpt2, "new", "--lora-rank 4 --lora-target-modules wte --steps 10 --lr 0.02"))
    adapter = final(tmp_path / "new")
    assert metric(tmp_path / "new", "val_loss")[-1] == their_loss(chat_gpt2, adapter)


def test_exchange_a_tuned_model_keeps_its_tokens_template_and_stops(chat_gpt2, tune, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def facts(folder):
        tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
        ids = [getattr(x, f"{kind}_token_id") for x in (model.config, model.generation_config) for kind in KINDS]
        return tokenizer.special_tokens_map, tokenizer.chat_template, len(tokenizer), tokenizer("a<turn>"), ids

    KINDS = "pad", "bos", "eos"
    train_gpt2.main(tune(chat_gpt2, "once", "--steps 1"))
    train_gpt2.main(tune(tmp_path / "once", "twice", "--steps 1"))
    assert facts(final(tmp_path / "twice")) == facts(chat_gpt2)
    assert read_json(final(tmp_path / "once") / "config.json")["n_ctx"] == 16  # llama.cpp reads this


def test_exchange_sampling_stops_at_any_of_the_models_stop_ids(chat_gpt2, tune, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("abc<turn>" * 30)
    train_gpt2.main(tune(chat_gpt2, "out", "--steps 40 --lr 0.03"))
    capsys.readouterr()
    train_gpt2.main(words("--temperature 0 --prompt a --model", tmp_path / "out"))
    assert capsys.readouterr().out == "abc\n"


@pytest.mark.parametrize("end", ["<eos>", "<stop>"])
def test_exchange_a_bare_tokenizers_end_is_found_or_said_to_be_missing(gpt2, tmp_path, capsys, end):
    tokenizer_with("<pad>", end).save(str(tmp_path / "mine.json"))
    np.array([*b"abc", 257] * 100, "<u2").tofile(tmp_path / "tokens.bin")
    flags = "--steps 60 --lr 0.01 --tokenizer", tmp_path / "mine.json", "--data", tmp_path / "tokens.bin"
    train_gpt2.main(gpt2(tmp_path / "out", *flags))
    assert ("names no end token" in capsys.readouterr().err) == (end == "<stop>")
    train_gpt2.main(words("--temperature 0 --max-new-tokens 4 --prompt a --model", tmp_path / "out"))
    assert capsys.readouterr().out == {"<eos>": "abc\n", "<stop>": "abc<stop>a\n"}[end]


def test_exchange_the_older_tokenizer_layout_keeps_its_added_tokens(chat_gpt2, tune, tmp_path):
    from transformers import AutoTokenizer

    shutil.copytree(chat_gpt2, old := tmp_path / "old", ignore=shutil.ignore_patterns("tokenizer*"))
    tokenizer_with().model.save(str(old))
    write_json(old / "added_tokens.json", {"<|endoftext|>": 256, "<pad>": 257, "<new>": 258})
    write_json(old / "special_tokens_map.json", {"pad_token": {"content": "<pad>"}})
    train_gpt2.main(tune(old, "out", "--steps 1"))
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (old, final(tmp_path / "out")))
    assert after("a<new>").input_ids == before("a<new>").input_ids == [97, 258] and after.pad_token_id == 257


def test_exchange_a_config_that_leaves_settings_out_has_transformers_defaults(gpt2, tune, tmp_path):
    train_gpt2.main(gpt2(tmp_path / "run", "--arch modern --lr 0.1"))
    config = read_json((model := final(tmp_path / "run")) / "config.json")
    del config["final_logit_softcapping"], config["rms_norm_eps"]
    write_json(model / "config.json", config)
    train_gpt2.main(tune(model, "out", "--eval-only"))
    assert metric(tmp_path / "out", "val_loss") == [their_loss(model)]


# ---- SmolVLM ---------------------------------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def tied_vlm(tiny_vlm, scratch):
    weights = load_file(shutil.copytree(tiny_vlm, folder := scratch / "tied-vlm") / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    text = read_json(folder / "config.json")["text_config"] | {"tie_word_embeddings": True}
    edit_json(folder / "config.json", tie_word_embeddings=True, text_config=text)
    return folder


def their_vlm_loss(model, samples):
    losses = []
    for sample in samples:
        logits = model.eval()(**their_vlm_inputs(sample)).logits[0, :-1]
        losses.append(
            F.cross_entropy(logits, torch.tensor(sample.tokens[1:]).long(), reduction="none")[sample.trained[1:]]
        )
    return pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)


def test_exchange_a_tied_vlm_trains_tied_and_adapts_and_merges_as_in_peft(vlm, tied_vlm, chats, tmp_path):
    from peft import PeftModel

    samples = vlm_samples(open_vlm(tied_vlm.with_name("vlm")), chats)
    train_vlm.main(vlm(tmp_path / "full", "--steps 2 --model", tied_vlm))
    tuned = their_vlm(final(tmp_path / "full"))
    assert metric(tmp_path / "full", "val_loss") == [their_vlm_loss(x, samples) for x in (their_vlm(tied_vlm), tuned)]
    assert tuned.lm_head.weight is tuned.get_input_embeddings().weight

    flags = "--steps 2 --lr 0.05 --lora-rank 2 --lora-target-modules embed_tokens --model"
    train_vlm.main(vlm(tmp_path / "lora", flags, tied_vlm))
    train_vlm.main(words("--merge --model", tmp_path / "lora", "--out-dir", tmp_path / "merged"))
    for model in (
        PeftModel.from_pretrained(their_vlm(tied_vlm), final(tmp_path / "lora")),
        their_vlm(tmp_path / "merged"),
    ):
        assert metric(tmp_path / "lora", "val_loss")[-1] == their_vlm_loss(model, samples)
    assert_close(their_vlm(tmp_path / "merged").lm_head.weight, their_vlm(tied_vlm).lm_head.weight)


@pytest.mark.parametrize(("part", "name", "value"), [
    ("text_config", "hidden_act", "gelu"), ("text_config", "attention_bias", True),
    ("text_config", "model_type", "qwen2"), ("vision_config", "hidden_act", "quick_gelu"),
    (None, "image_mean", [0.48, 0.45, 0.4]), (None, "do_resize", False), (None, "resample", 2),
])  # fmt: skip
def test_exchange_a_vlm_that_would_differ_is_refused(vlm, tiny_vlm, tmp_path, capsys, part, name, value):
    shutil.copytree(tiny_vlm, model := tmp_path / "model")
    if part:
        edit_json(model / "config.json", **{part: read_json(model / "config.json")[part] | {name: value}})
    else:
        edit_json(model / "preprocessor_config.json", **{name: value})
    assert f"{name} = {value}" in refusal(capsys, train_vlm, vlm(tmp_path / "out", "--model", model))


def test_exchange_only_the_weights_that_transformers_would_load_are_read(chat_gpt2, tune, tmp_path):
    from transformers import AutoModelForCausalLM

    others = {name: x + 1 for name, x in load_file(chat_gpt2 / "model.safetensors").items()}
    save_file(others, shutil.copytree(chat_gpt2, tmp_path / "ema") / "model_ema.safetensors")
    sharded = shutil.copytree(chat_gpt2, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(chat_gpt2).save_pretrained(sharded, max_shard_size="20KB")
    save_file(others, sharded / "model-00009-of-00009.safetensors")
    for name in "ema", "sharded":
        train_gpt2.main(tune(tmp_path / name, f"{name}-run", "--eval-only"))
        assert metric(tmp_path / f"{name}-run", "val_loss") == [their_loss(tmp_path / name)]


def test_exchange_an_adapter_in_a_pickle_is_refused_and_not_passed_over(chat_gpt2, tune, tmp_path, capsys):
    stored = save_adapter(chat_gpt2, tmp_path / "adapter") / "adapter_model.safetensors"
    torch.save(load_file(stored), stored.with_suffix(".bin"))
    stored.unlink()
    assert "no adapter_model.safetensors" in refusal(capsys, train_gpt2, tune(stored.parent, "out", "--eval-only"))


@pytest.mark.parametrize("dtype, config", [(torch.int8, {}), (torch.float8_e4m3fn, {"quant_method": "fp8"})], ids=str)
def test_exchange_a_model_that_is_stored_quantised_is_refused(vlm, tiny_vlm, tmp_path, capsys, dtype, config):
    weights = load_file(shutil.copytree(tiny_vlm, tmp_path / "model") / "model.safetensors")
    rounded = {name: (100 * x).to(dtype) for name, x in weights.items() if name.endswith("up_proj.weight")}
    save_file(weights | rounded, tmp_path / "model/model.safetensors")
    edit_json(tmp_path / "model/config.json", quantization_config=config)
    assert "stored quantised" in refusal(capsys, train_vlm, vlm(tmp_path / "out", "--model", tmp_path / "model"))


def test_exchange_a_video_lora_means_the_same_under_any_prefix_and_with_mixed_ranks(video, tmp_path, capsys):
    mixed, padded = {}, {}
    for block, rank in enumerate([2, 4, 3]):
        A, B = (f"transformer_blocks.{block}.attn1.to_v.lora_{factor}.weight" for factor in "AB")
        mixed |= {A: torch.randn(rank, 32), B: torch.randn(32, rank)}
        padded |= {A: F.pad(mixed[A], (0, 0, 0, 4 - rank)), B: F.pad(mixed[B], (0, 4 - rank))}

    def argv(name, prefix, factors):
        save_file({prefix + key: x for key, x in factors.items()}, tmp_path / f"{name}.safetensors")
        return video(tmp_path / name, "--eval-only --adapter", tmp_path / f"{name}.safetensors")

    forms = [("transformer.", padded), ("", padded), ("base_model.model.", padded), ("transformer.", mixed)]
    forms.append(("transformer.", {key: 0 * x for key, x in padded.items()}))
    for number, form in enumerate(forms):
        cog.main(argv(str(number), *form))
    *losses, base = (metric(tmp_path / str(number), "val_loss")[0] for number in range(5))
    assert losses == pytest.approx(losses[:1] * 4, rel=1e-5) and abs(losses[0] - base) > 1e-3
    assert "unet" in refusal(capsys, cog, argv("unplaced", "unet.", padded))


def test_exchange_a_scheduler_that_predicts_noise_is_refused(video, pipelines, tmp_path, capsys):
    model = shutil.copytree(pipelines("1.5-i2v"), tmp_path / "model")
    edit_json(model / "scheduler/scheduler_config.json", prediction_type="epsilon")
    assert "prediction_type = epsilon" in refusal(capsys, cog, video(tmp_path / "out", "--model", model))


def test_exchange_video_settings_come_from_the_processor_and_go_back_to_it(vlm, tiny_vlm, chats, tmp_path):
    import transformers

    model = shutil.copytree(tiny_vlm, tmp_path / "model", ignore=shutil.ignore_patterns("preprocessor*"))
    tile = {"longest_edge": 32}
    transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(size={"longest_edge": 64}, max_image_size=tile),
        transformers.PreTrainedTokenizerFast(tokenizer_file=str(model / "tokenizer.json")),
        transformers.SmolVLMVideoProcessor(size=tile, max_image_size=tile, fps=0.5, num_frames=5),
    ).save_pretrained(model)
    row = llava("<video>What?", "Light.", video=str(chats.parent / "clip.mp4"))  # of 4 seconds

    def frames(folder):
        return vlm_samples(open_vlm(folder), write_rows(tmp_path / "a.jsonl", [row]))[0].tiles

    assert frames(model) == 2
    train_vlm.main(vlm(tmp_path / "tuned", "--fps 2 --max-frames 3 --lora-rank 2 --steps 1 --model", model))
    train_vlm.main(words("--merge --model", tmp_path / "tuned", "--out-dir", tmp_path / "merged"))
    for folder in final(tmp_path / "tuned"), tmp_path / "merged":
        theirs = transformers.AutoProcessor.from_pretrained(folder).video_processor
        assert (theirs.fps, theirs.num_frames, theirs.size["longest_edge"], frames(folder)) == (2, 3, 32, 3)


def test_exchange_a_vlm_with_another_chat_layout_or_size_is_refused(vlm, tiny_vlm, tmp_path, capsys):
    shutil.copytree(tiny_vlm, model := tmp_path / "model")
    edit_json(model / "preprocessor_config.json", size={"height": 32, "width": 32})
    assert "give --image-target-size" in refusal(capsys, train_vlm, vlm(tmp_path / "out", "--model", model))
    (model / "chat_template.jinja").write_text("{% for turn in messages %}### {{ turn.content }}{% endfor %}")
    assert "chat layout" in refusal(capsys, train_vlm, vlm(tmp_path / "out", "--model", model))
