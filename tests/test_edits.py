"""An ordinary edit to a trainer holds everywhere: in the caches, the checkpoints, the fast paths and the scores."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import kernels
import train_cogvideox as cog
import train_gpt2
import train_vlm
from plaintrain.reading import read_json

from helpers import (
    assert_same_run,
    attention_in_float64,
    checked,
    clip_row,
    final,
    fork,
    metric,
    refusal,
    slow,
    words,
    write_rows,
)

FLAG = '    flag("--n-embd", type=cli.positive, help="width")\n'
ATTEND = "        attend = kernels.attend_within(batch.cu_seqlens, tokens.shape[1], dropout=dropout)\n"
ADDED = "    added = parameters.added_to("
STEP = "        optimizer.step(lr_share, grad_norm)  # which also drops the gradients\n"
WINDOW = """        t = torch.arange(tokens.shape[1], dtype=torch.int32)
        attend = functools.partial(kernels.attention, mask=kernels.make_mask((t - 3).clamp(min=0), t + 1, len(t)))
"""


@pytest.fixture
def score(tmp_path):
    """(trainer, flags) -> the val_loss of --eval-only."""

    def run(trainer, argv, *more):
        out = tmp_path / f"scored-{len(list(tmp_path.glob('scored-*')))}"
        trainer.main(argv(out, "--eval-only", *more))
        return metric(out, "val_loss")[0]

    return run


# ---- Caches ----------------------------------------------------------------------------------------------------------


@slow
@pytest.mark.parametrize("trainer, kind, edit", [
    (train_vlm, "vlm", ("patch_embedding(tiles / 127.5 - 1)", "patch_embedding((tiles / 255 - 0.45) / 0.225)")),
    (train_vlm, "vlm", ("return self.modality_projection.proj(x)", "return 2 * self.modality_projection.proj(x)")),
    (train_vlm, "vlm", ("    turns = []\n", "@@    row = json.loads(json.dumps(row).replace('Noise', 'NOISE'))\n")),
    (cog, "video", ("    caption = clip_lists.caption_of(row)\n", "    caption = 'a red ball'\n")),
    (cog, "video", ("return latent * self.pipe.vae.scaling_factor", "return latent")),
    (cog, "video", ("    def encode(self", "    def store(s, c, x, v): super().store(c, x.flip(1), v)\n@@")),
    (train_vlm, "vlm", (ADDED, "    model.stages[0].encoder.layers[0].attend = lambda q, k, v: v\n@@")),
], ids=["tower", "connector", "parse_turns", "read_clip", "encode", "store", "attribute"])  # fmt: skip
def test_edits_neither_read_nor_poison_the_stock_cache(request, score, tmp_path, trainer, kind, edit):
    argv = request.getfixturevalue(kind)
    edited = fork(tmp_path, edit, ("import math\n", "@@import json\n"), of=trainer)
    first = [score(each, argv, "--cache-dir", tmp_path / "a") for each in (trainer, edited)]
    second = [score(each, argv, "--cache-dir", tmp_path / "b") for each in (edited, trainer)]
    assert first == second[::-1] and first[0] != first[1]


NEW_FLAG = ('    flag = parser.section("data")\n', '@@    flag("--mine", type=cli.boolean)\n')


@slow
@pytest.mark.parametrize("trainer, kind, edits", [
    (train_vlm, "vlm", [("        is_taught = {", "        turns = [('user', ['Hi'])] * self.args.mine + turns\n@@")]),
    (train_vlm, "vlm", [
        (ADDED, "    model.stages[0].depth = 1 if args.mine else None\n@@"),
        ("encoder.layers:\n            x = block(x)", "encoder.layers[: self.depth]:\n            x = block(x)"),
    ]),
    (cog, "video", [
        ("def read_clip(", "def styled(text, args): return 'red ' * args.mine + text\n@@"),
        ("caption=caption,", "caption=styled(caption, args),"),
    ]),
    (cog, "video", [
        ("    def encode(self", "    def turned(self, x): return x.flip(1) if self.args.mine else x\n@@"),
        ("self.mesh.move(pixels[None]) / 127.5", "self.turned(pixels)[None] / 127.5"),
    ]),
    (cog, "video", [
        ("caption=caption,", "@@ backwards=args.mine,"),
        ("self.mesh.move(pixels[None]) / 127.5", "(pixels.flip(1) if clip.backwards else pixels)[None] / 127.5"),
    ]),
    (cog, "video", [
        ("caption=caption,", "caption='red ' * args.mine + caption,"),
        ("self.mesh.move(pixels[None]) / 127.5", "pixels.flip([1] * (clip.caption[:3] == 'red'))[None] / 127.5"),
    ]),
    (train_vlm, "vlm", [
        (ADDED, "    model.stages[0].register_buffer('std', torch.tensor(0.5 - 0.4 * args.mine), False)\n@@"),
        ("tiles / 127.5 - 1", "(tiles / 255 - 0.5) / self.std"),
    ]),
], ids=["chat", "tower", "helper", "encode", "field", "caption", "buffer"])  # fmt: skip
def test_edits_that_a_flag_switches_on_count_for_the_cache(request, score, tmp_path, trainer, kind, edits):
    argv, edited = request.getfixturevalue(kind), fork(tmp_path, NEW_FLAG, *edits, of=trainer)
    off, on = (score(edited, argv, flag, "--cache-dir", tmp_path / "a") for flag in ("", "--mine"))
    assert off != on == score(edited, argv, "--mine --cache-dir", tmp_path / "b")


def test_edits_from_outside_count_for_the_cache_too(vlm, score, tmp_path, monkeypatch):
    def shout(row):
        return [(role, [x.upper() if isinstance(x, str) else x for x in parts]) for role, parts in stock(row)]

    stock = train_vlm.parse_turns
    quiet = score(train_vlm, vlm)
    monkeypatch.setattr(train_vlm, "parse_turns", shout)
    assert score(train_vlm, vlm) == score(train_vlm, vlm, "--cache-dir", tmp_path) != quiet


# ---- What a fork adds ------------------------------------------------------------------------------------------------


def test_edits_a_field_of_the_config_is_saved_and_its_flag_is_not_ignored(gpt2, small_gpt2, score, tmp_path, capsys):
    scaled = fork(
        tmp_path,
        (FLAG, '@@    flag("--scale", type=cli.amount, default=1.0)\n'),
        ("    dropout: float = 0.0\n", "@@    embed_scale: float = 1.0\n"),
        ("self.drop(x + self", "self.drop(self.config.embed_scale * x + self"),
        ("        n_inner=4 * width,\n", "@@        embed_scale=args.scale,\n"),
    )
    scaled.main(gpt2(tmp_path / "run", "--scale 8"))
    for flags in "", "--scale 8":
        assert [score(scaled, gpt2, flags, "--model", tmp_path / "run")] == metric(tmp_path / "run", "val_loss")[-1:]
    argv = gpt2(tmp_path / "out", "--model", tmp_path / "run")
    assert "--scale would make embed_scale 2.0, but --model has 8.0" in refusal(
        capsys, scaled, words(argv, "--scale 2")
    )
    assert "--n-layer would make n_layer 3" in refusal(capsys, scaled, words(argv, "--n-layer 3"))
    assert "whose Config has embed_scale" in refusal(capsys, train_gpt2, argv)
    scaled.main(gpt2(tmp_path / "tuned", "--scale 3 --model", small_gpt2))  # which has no such field
    assert read_json(final(tmp_path / "tuned") / "config.json")["plaintrain"] == {"embed_scale": 3}
    adapted = scaled.main(gpt2(tmp_path / "adapted", "--scale 3 --lora-rank 2 --model", small_gpt2))
    assert score(scaled, gpt2, "--model", adapted.folder) == adapted.metrics[-1]["val_loss"]


ADDITIONS = {  # a layer in each block, and one at the top
    "gpt2": (train_gpt2, [
        ("        self.ln_2 = LayerNorm(C, config.eps)\n", "@@        self.added = nn.Linear(C, 1)\n"),
        ("self.attn.c_proj(mixed))", "self.attn.c_proj(mixed * self.added(x).sigmoid()))"),
        ("        self.transformer = group(\n", "        self.added = nn.Parameter(torch.ones(1))\n@@"),
        ("self.drop(x + self", "self.drop(self.added * x + self"),
    ]),
    "vlm": (train_vlm, [
        ("        self.head_dim = config.head_dim\n", "@@        self.added = nn.Linear(C, 1)\n"),
        ("        x = x + attn.o_proj(", "        heads = heads * self.added(y).sigmoid()[..., None]\n@@"),
        ("        self.frozen_stages = 0", "        self.added = nn.LayerNorm(text.hidden_size)\n@@"),
        ("seen.flatten(0, 1).to(x.dtype))", "self.added(seen.flatten(0, 1).to(x.dtype)))"),
    ]),
    "video": (cog, [
        ("        self.control = control\n", "@@        self.added = nn.Linear(32, 32)\n"),
        ("        self.config = transformer.config\n", "@@        transformer.added = nn.Linear(32, 32)\n"),
        ("        control = self.control if", "        video = self.added(video) + self.transformer.added(video)\n@@"),
    ]),
}  # fmt: skip


@pytest.mark.parametrize("kind, flags", [
    ("gpt2", "--lora-rank 2"), ("vlm", ""), ("vlm", "--lora-rank 2 --bits 4"),
    ("video", ""), ("video", "--lora-rank 2"), ("video", "--training-type sft"),
])  # fmt: skip
def test_edits_new_layers_are_trained_saved_and_restored(request, small_gpt2, score, tmp_path, capsys, kind, flags):
    trainer, edits = ADDITIONS[kind]
    edited, argv, run = fork(tmp_path, *edits, of=trainer), request.getfixturevalue(kind), tmp_path / "run"
    edited.main(argv(run, flags, "--steps 2 --save-every 1", ["--model", small_gpt2] * (kind == "gpt2")))
    files = [next(x for x in (run / f"checkpoint-{n}").glob("*.safetensors") if x.stem != "optimizer") for n in (1, 2)]
    first, second = ({name: x for name, x in load_file(file).items() if "added" in name} for file in files)
    assert len(first) >= 4 and not any(first[name].equal(second[name]) for name in first)
    assert [score(edited, argv, "--seed 1 --model", run)] == metric(run, "val_loss")[-1:]
    resumed = shutil.copytree(run, tmp_path / "resumed", ignore=shutil.ignore_patterns("checkpoint-2"))
    edited.main(words("--resume --out-dir", resumed))
    assert_same_run(resumed, run)
    assert "no use for" in refusal(capsys, trainer, argv(tmp_path / "out", "--eval-only --model", run))


@pytest.mark.parametrize("trainer, kind, name, edits", [
    (train_vlm, "vlm", "q_layernorm", [
        ("        self.head_dim = config.head_dim\n", "@@        self.q_layernorm = RMSNorm(self.head_dim)\n"),
        ("kernels.rotate(q, rope)", "self.q_layernorm(@@)"),
    ]),
    (cog, "video", "conv", [
        ("        self.control = control\n", "@@        self.conv = nn.Conv1d(32, 32, 1)\n"),
        ("        control = self.control if", "        video = self.conv(video.mT).mT\n@@"),
    ]),
])  # fmt: skip
def test_edits_a_new_layer_may_be_named_much_like_a_stock_one(request, score, tmp_path, trainer, kind, name, edits):
    argv, edited = request.getfixturevalue(kind), fork(tmp_path, *edits, of=trainer)
    run = edited.main(argv(tmp_path / "run", "--lora-rank 2 --steps 2"))
    assert any(name in key for key in load_file(run.checkpoint / "optimizer.safetensors"))
    assert score(edited, argv, "--seed 5 --model", run.folder) == run.metrics[-1]["val_loss"]


def test_edits_a_new_layer_under_lora_is_no_part_of_the_reference(vlm, pairs, tmp_path, capsys):
    edited = fork(tmp_path, *ADDITIONS["vlm"][1], of=train_vlm)
    argv = vlm(tmp_path / "out", "--stage dpo --lora-rank 2 --data", pairs, "--val-data", pairs)
    assert "give --ref-model" in refusal(capsys, edited, argv)


def test_edits_a_clip_may_have_a_field_of_its_own(video, clips, tmp_path, capsys):
    edited = fork(
        tmp_path,
        ('        rate=facts.get("rate"),\n', '@@        weight=torch.tensor(float(row["weight"])),\n'),
        ("    numbers: list[int]  # of", "    weights: Tensor\n@@"),
        ("            numbers=np.repeat(", "            weights=torch.stack([clip.weight for clip in chosen]),\n@@"),
        ("losses = (v - target).square().flatten(1).mean(1)", "@@ * batch.weights"),
        of=cog,
    )
    data = write_rows(tmp_path / "a.jsonl", [clip_row(str(clips.parent / "a.mp4"), weight=3)])
    flags = words("--steps 1 --resume --data", data, "--val-data", data)
    cog.main(video(tmp_path / "stock", flags))
    for name in "cold", "warm":
        edited.main(video(tmp_path / name, flags))
        assert metric(tmp_path / name) == pytest.approx([3 * metric(tmp_path / "stock")[0]])
    write_rows(data, [clip_row(str(clips.parent / "a.mp4"), weight=2)])
    assert "the clips' own fields" in refusal(capsys, edited, video(tmp_path / "cold", flags))


def test_edits_to_how_a_row_is_read_reach_its_question(tiny_vlm, tmp_path):
    edit = "where, parse_turns(row), folder", "where, [('system', ['Be brief.']), *parse_turns(row)], folder"
    edited = fork(tmp_path, edit, of=train_vlm)
    args = edited.parse_args(words("--data a.jsonl --model", tiny_vlm))
    chat = edited.Chat(edited.Inputs(args, edited.SmolVLM).source, args)
    row = {"question": "Q", "answer": "A"}
    trained, asked = (read("row 1", row, tmp_path, 1) for read in (chat.read, chat.read_question))
    assert asked.tokens.tolist() == trained.tokens[: trained.last_answer].tolist()


def test_edits_a_field_for_each_token_grows_with_an_answer(vlm, tmp_path):
    edited = fork(
        tmp_path,
        ("    rewards: Tensor | None = None", "    is_odd: Any = None\n@@"),
        ("        samples=samples,\n", "@@        is_odd=torch.tensor(tokens % 2).view(B, -1, 1),\n"),
        ("        x = self.embed(batch)\n", "        x = self.embed(batch) * (1 + batch.is_odd)\n"),
        of=train_vlm,
    )
    run = edited.main(vlm(tmp_path / "out", "--steps 1 --predict"))
    assert 0 <= run.metrics[-1]["val_exact_match"] <= 1 < run.metrics[-1]["val_loss"]


def test_edits_a_frozen_stage_may_give_another_shape(vlm, tmp_path):
    twice = "post_layernorm(x).to(patches.dtype)", "@@.repeat(1, 1, 2)"
    halved = '        sizes = {"y": self.side', "        x = x.chunk(2, dim=2)[1]\n@@"
    stock = train_vlm.main(vlm(tmp_path / "stock"))
    edited = fork(tmp_path, twice, halved, of=train_vlm).main(vlm(tmp_path / "edited"))
    assert edited.metrics[-1]["val_loss"] == pytest.approx(stock.metrics[-1]["val_loss"], rel=1e-5)


def test_edits_to_a_captions_embedding_reach_a_prompt(pipelines, clips, tmp_path):
    edited = fork(tmp_path, ("    def encode(self", "    def text(self, text): return super().text('red')\n@@"), of=cog)
    flags = words("--train-resolution 9x32x48 --sampling-steps 2 --guidance-scale 1 --cache-dir", tmp_path)
    flags += words("--model", pipelines("1.5-i2v"), "--image", clips.parent / "a.mp4")
    sheets = []
    for number, (trainer, prompt) in enumerate([(cog, "red"), (edited, "ball"), (cog, "ball")]):
        trainer.main(words(flags, "--prompt", prompt, "--negative-prompt", prompt, "--out-dir", tmp_path / f"{number}"))
        sheets.append((tmp_path / f"{number}/samples/video-0.png").read_bytes())
    assert sheets[0] == sheets[1] != sheets[2]


def test_edits_a_conversation_may_have_a_field_of_its_own(vlm, tmp_path):
    read = "self.read(where, row, folder, folder_rate)\n\n    def read_question"
    weigh = 'return {"loss": model(batch), "given": dist.Max(max(x.given[1] for x in batch.samples))}'
    edits = (read, read.replace(")", ")._replace(given=(0, len(row)))", 1)), ('return {"loss": model(batch)}', weigh)
    fork(tmp_path, *edits, of=train_vlm).main(vlm(tmp_path / "out", "--steps 1 --batch-size 6"))
    assert metric(tmp_path / "out", "given") == [3]


@slow
def test_edits_state_means_and_maxima_hold_under_every_check(tmp_path, capsys):
    before = """    weights = list(parameters.trained(model).values())
    state = run.state.setdefault("mine", {"ema": [x.detach().clone() for x in weights], "clipped": 0})
@@"""
    keep = """@@        with torch.no_grad():
            torch._foreach_lerp_(state["ema"], weights, 0.05)
            lag = sum(whole(a - x).square().sum() for a, x in zip(state["ema"], weights))
        state["clipped"] += int(grad_norm > args.grad_clip)
        mine = {"lag": dist.Mean(lag), "clipped": dist.Max(state["clipped"])}
        mine["top"] = dist.Max(max(x.tokens[:, 0].max() for x in batches))
        mine["id"] = dist.Mean(sum((x.tokens * x.weights).sum() for x in batches) / my_tokens, my_tokens)
"""
    edits = [(STEP, keep), ("my_tokens, flops)", "my_tokens, flops, **mine)"), ("    debugging.attach", before)]
    edits.append(("PRESETS = {", "from plaintrain.tensor_files import whole\n@@"))
    assert not checked(capsys, fork(tmp_path, *edits), "--shard full")[1]


def test_edits_a_maximum_in_a_loss_is_not_divided(vlm, tmp_path):
    worst = 'return {"loss": model(batch), "worst": dist.Max(-model(batch, logprobs_at=1).min())}'
    edited = fork(tmp_path, ('return {"loss": model(batch)}', worst), of=train_vlm)
    edited.main(vlm(tmp_path / "whole", "--steps 1"))
    edited.main(vlm(tmp_path / "parts", "--steps 1 --batch-size 1 --grad-accum 4"))
    assert metric(tmp_path / "parts", "worst") == pytest.approx(metric(tmp_path / "whole", "worst"))
    assert metric(tmp_path / "whole", "worst") > metric(tmp_path / "whole")


def test_edits_an_embedding_in_a_block_goes_to_adamw(gpt2, tmp_path):
    edit = "        self.ln_2 = LayerNorm(C, config.eps)\n", "@@        self.values = nn.Embedding(7, C)\n"
    fork(tmp_path, edit).main(gpt2(tmp_path / "out", "--optimizer muon --steps 1"))
    stored = load_file(final(tmp_path / "out") / "optimizer.safetensors")
    assert {"transformer.h.0.values.weight.exp_avg", "transformer.h.0.mlp.c_fc.weight.momentum"} <= set(stored)


# ---- Fast paths ------------------------------------------------------------------------------------------------------


def test_edits_to_the_logits_are_trained_with(gpt2, vlm, tmp_path, capsys):
    fork(tmp_path, ("kernels.soft_cap(logits, self.config.softcap)", "kernels.soft_cap(logits, 2.0)")).main(
        gpt2(tmp_path / "a")
    )
    assert capsys.readouterr().out.count("edited: `logits`") == 1
    fork(tmp_path, ("    softcap: float = 0.0", "    softcap: float = 2.0")).main(gpt2(tmp_path / "fused"))
    assert "edited" not in capsys.readouterr().out
    assert_same_run(tmp_path / "a", tmp_path / "fused", 1e-4)

    fork(tmp_path, ("return self.lm_head(x)", "return self.lm_head(x) / 2"), of=train_vlm).main(vlm(tmp_path / "b"))
    fork(tmp_path, ("return decoder.norm(x)", "return decoder.norm(x) / 2"), of=train_vlm).main(vlm(tmp_path / "c"))
    assert_same_run(tmp_path / "b", tmp_path / "c", 1e-4)
    switched = (
        ("return self.lm_head(x)", "@@ / 2 if hasattr(self, 'half_') else self.lm_head(x)"),
        (ADDED, "    model.half_ = 1\n@@"),
    )
    fork(tmp_path, *switched, of=train_vlm).main(vlm(tmp_path / "d"))
    assert_same_run(tmp_path / "d", tmp_path / "b")


@pytest.mark.parametrize(
    "edit", [(ATTEND, WINDOW), ("for index in stage.blocks:", "for index in [*stage.blocks] * 2:")]
)
def test_edits_that_the_kv_cache_misses_are_sampled_by_the_full_pass(small_gpt2, tmp_path, capsys, edit):
    edited = fork(tmp_path, edit)
    model = edited.GPT2(edited.Config("gpt2", 257, 2, 2, 32, 16, 128))
    model.load_state_dict(load_file(small_gpt2 / "model.safetensors"))
    tokens = list(b"the cat")
    while len(tokens) < 16:
        x = torch.tensor([tokens])
        batch = edited.Batch(x, x, x, torch.arange(len(tokens))[None])
        tokens.append(int(model(batch, score=lambda x, *_: model.logits(x[-1])).argmax()))
    flags = words("--temperature 0 --max-new-tokens 9 --dtype fp32 --allow-changed-code --model", small_gpt2)
    edited.main([*flags, "--prompt", "the cat"])
    said, _, text = capsys.readouterr().out.partition("\n")
    assert said.startswith("edited: cached decoding") and text == bytes(tokens).decode(errors="replace") + "\n"


def test_edits_to_the_vlms_attention_reach_its_answers(vlm, rewards, tmp_path, capsys, monkeypatch):
    scale = "attends = caches or [lambda *qkv: batch.make_attend()(*qkv) / 2]"
    outside = fork(tmp_path, ("attends = caches or [batch.make_attend()]", scale), of=train_vlm)
    outside.main(vlm(tmp_path / "full", rewards, "--steps 2"))
    assert capsys.readouterr().out.count("edited: cached decoding") == 1
    inside = fork(tmp_path, ("kernels.rotate(k, rope), v)", "kernels.rotate(k, rope), v / 2)"), of=train_vlm)
    inside.main(vlm(tmp_path / "cached", rewards, "--steps 2"))
    assert "edited" not in capsys.readouterr().out
    assert metric(tmp_path / "full", "reward") == metric(tmp_path / "cached", "reward")


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_edits_a_mask_of_ones_own_works_at_any_batch_size(interpreter, backend):
    q, k, v = torch.randn(3, 3, 20, 2, 16).unbind()
    t = torch.arange(20, dtype=torch.int32)
    ours = kernels.attention(q, k, v, mask=kernels.make_mask((t - 3).clamp(min=0), t + 1, 20), backend=backend)
    windows = [
        attention_in_float64(*(x[:, max(0, n - 3) : n + 1] for x in (q, k, v)), True, None)[0] for n in range(20)
    ]
    assert_close(ours.double(), torch.stack([x[:, -1] for x in windows], 1), rtol=0, atol=1e-5)


# ---- Scores, and other code's checkpoints ----------------------------------------------------------------------------


@slow
@pytest.mark.parametrize("trainer, kind, edit", [
    (train_gpt2, "gpt2", ("return self.cross_entropy(x, targets, weights)", "@@ + (weights * x[:, 0] ** 2).sum()")),
    (train_gpt2, "gpt2", ("return (score or self.loss)(", "return x.square().sum() + (score or self.loss)(")),
    (train_vlm, "vlm", ("return kernels.head_loss(", "return x.square().sum() + kernels.head_loss(")),
    (train_vlm, "vlm", ("weights=torch.tensor(weights[targets])", "weights=torch.tensor(targets % 3 + 1).float()")),
    (cog, "video", ("losses = (v - target).square().flatten(1).mean(1)", "@@ * self.a[t].float()")),
    (cog, "video", ("return int(1000 * (low + u * (1 - low)))", "return int(1000 * u**3)")),
    (cog, "video", ("model.config).shape, generators)", "@@ + 0.5")),
], ids=["loss", "forward", "vlm", "weights", "weighting", "timesteps", "noise"])  # fmt: skip
def test_edits_to_the_training_loss_leave_the_scores_plain(request, tmp_path, trainer, kind, edit):
    argv = request.getfixturevalue(kind)
    trainer.main(argv(tmp_path / "stock", "--steps 1"))
    fork(tmp_path, edit, of=trainer).main(argv(tmp_path / "fork", "--steps 1"))
    assert metric(tmp_path / "fork") != metric(tmp_path / "stock")
    for name in "val_loss", "val_bpb":
        assert metric(tmp_path / "fork", name)[:1] == metric(tmp_path / "stock", name)[:1]


def test_edits_a_stage_of_ones_own_reports_the_plain_loss_beside_its_other_scores(vlm, tmp_path, monkeypatch):
    def halved(model, batch, reference, args):
        return {"loss": model(batch) / 2, "whole": model(batch)}

    monkeypatch.setitem(train_vlm.LOSSES, "halved", halved)
    stock, own = (train_vlm.main(vlm(tmp_path / x, "--steps 1 --stage", x)).metrics[0] for x in ("sft", "halved"))
    assert own["val_loss"] == stock["val_loss"] == pytest.approx(own["val_whole"])


@slow
@pytest.mark.parametrize("trainer, kind, flags, edit", [
    (train_gpt2, "gpt2", "--steps 30 --lr 0.02", (ATTEND, WINDOW)),
    (train_vlm, "vlm", "--lora-rank 2", ("patch_embedding(tiles / 127.5 - 1)", "patch_embedding(tiles / 255)")),
    (cog, "video", "--lora-rank 2", ("target = signal * eps - sigma * clean", "target = clean")),
], ids=["window", "tower", "target"])  # fmt: skip
def test_edits_other_code_is_refused_unless_it_is_meant(
    request, clips, score, tmp_path, capsys, trainer, kind, flags, edit
):
    argv, run, edited = request.getfixturevalue(kind), tmp_path / "run", fork(tmp_path, edit, of=trainer)
    edited.main(argv(run, flags))
    for dtype in "fp32", "bf16", "fp16":
        assert score(edited, argv, "--model", run, "--dtype", dtype) == pytest.approx(
            metric(run, "val_loss")[-1], rel=0.05
        )
    prompt = words(
        "--prompt a --model", run, ["--image", clips.parent / "cat.png", "--out-dir", tmp_path] * (kind == "video")
    )
    for job in argv(tmp_path / "out", "--eval-only --model", run), prompt, words("--resume --steps 31 --out-dir", run):
        assert re.search(f"own code is in {run / 'source'}.*--allow-changed-code", refusal(capsys, trainer, job))
    if "lora" in flags:  # other settings, and merging, do not get round it
        other = "--seq-len 1024" if kind == "vlm" else "--lora-scale 0.5"
        merge = words("--merge --model", run, "--out-dir", tmp_path / "merged")
        assert all("own code" in refusal(capsys, trainer, job) for job in (merge, words(prompt, other)))
        assert score(edited, argv, other, "--model", run)
        edited.main(merge)
        assert "own code" in refusal(capsys, trainer, words(prompt, "--model", tmp_path / "merged"))
        assert score(edited, argv, "--model", tmp_path / "merged")
    assert not list(run.glob("source/from-step-*"))
    assert score(trainer, argv, "--allow-changed-code --model", run) != metric(run, "val_loss")[-1]


def test_edits_code_that_cannot_take_the_fixed_input_is_other_code(gpt2, small_gpt2, tmp_path, capsys):
    edited = fork(tmp_path, ("    T = min(model.config.n_positions, 1024)\n", "@@    model.missing\n"))
    argv = gpt2(tmp_path / "out", "--eval-only --model", small_gpt2)
    assert "--allow-changed-code" in refusal(capsys, edited, argv)


# ---- What cannot work ------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("line, words_of_advice", [
    ("run.global_batch = 12", "another --batch-size"), ("run.progress.global_batch *= 2", "another --batch-size"),
    ("args.grad_accum += 1", "another --batch-size"), ("train.seq_len = 8", "--resume-from"),
    ("optimizer.lr /= 2", "dist.schedule"), ("model.head.requires_grad_(False)", "another run"),
    ("run.steps = 3", "break"),
    ("run.state['seen'] = {1, 2}", "would not come back"),
])  # fmt: skip
def test_edits_that_cannot_work_stop_at_once(gpt2, tmp_path, capsys, line, words_of_advice):
    assert words_of_advice in refusal(capsys, fork(tmp_path, (STEP, f"@@        {line}\n")), gpt2(tmp_path / "out"))
    assert len(metric(tmp_path / "out")) <= 1


def test_edits_to_a_parts_rate_in_mid_run_stop_at_once(vlm, tmp_path, capsys):
    edited = fork(tmp_path, (STEP, "@@        args.connector_lr = 0\n"), of=train_vlm)
    assert "args.connector_lr cannot change in mid-run" in refusal(capsys, edited, vlm(tmp_path / "out"))


def test_edits_a_loop_that_is_left_early_saves_where_it_ends(gpt2, tmp_path):
    last = "    return run.finish("
    fork(tmp_path, (last, "        if run.step == 3:\n            break\n@@")).main(gpt2(tmp_path / "out"))
    assert final(tmp_path / "out").name == "checkpoint-3"


def test_edits_the_optimizers_eps_is_not_taken_for_the_configs(gpt2, tmp_path):
    train_gpt2.main(gpt2(tmp_path / "base", "--arch modern --steps 1"))
    run = train_gpt2.main(gpt2(tmp_path / "tuned", "--steps 1 --eps 1e-9 --model", tmp_path / "base"))
    assert train_gpt2.load(run.checkpoint)[0].config.eps == 1e-6
