"""The batched generator: what it draws, and how often it runs the decoder or asks the device."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch.testing import assert_close

import dist
import kernels
import train_vlm
from plaintrain import generation, order
from plaintrain.vlm.answer_cache import AnswerCache

from helpers import attention_in_float64, open_vlm, their_vlm, their_vlm_inputs, vlm_samples


@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, 0), (0.6, 0), (2.0, 5), (1.0, 99)])
def test_generation_draws_follow_the_softmax(temperature, top_k):
    logits, rows = torch.randn(14) / 2, 2000  # 11 tokens do not fill a square, and 3 are an embedding's padding
    sampling = generation.Sampling(generation.STRETCH + 3, temperature, top_k, vocab_size=11, end=-1)
    same = logits.expand(rows, -1)
    drawn = np.array(generation.draw(same, lambda _: same, [order.generator(0)], sampling, dist.Mesh()))
    best, ids = logits[:11].double().topk(min(top_k or 11, 11))
    shares = (best / temperature).softmax(0).numpy()
    counts = np.bincount(drawn.flatten(), minlength=14)[ids]
    assert counts.sum() == drawn.size and chisquare(counts, shares * drawn.size).pvalue > 1e-3
    for distance in 1, generation.STRETCH:  # tokens agree no more often than chance has it
        assert (drawn[:, distance] == drawn[:, 0]).mean() == pytest.approx((shares**2).sum(), abs=0.03)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.integers(1, 3), st.sampled_from([(3, 1), (4, 2)]))
def test_generation_cache_attends_as_each_whole_answer_would(lengths, count, heads):
    def qkv(tokens):
        return [torch.randn(1, tokens, H, 8) for H in (heads[0], heads[1], heads[1])]

    cache, prompts = AnswerCache(lengths, count, 3, dist.Mesh()), qkv(sum(lengths))
    starts = np.cumsum([0, *lengths])
    (read,) = cache.read_prompts(kernels.attend_within(torch.tensor(starts), sum(lengths)), layers=1)
    read(*prompts)
    rows = [[x[:, start:stop] for x in prompts] for start, stop in itertools.pairwise(starts)]
    rows = [row for row in rows for _ in range(count)]
    for _ in range(3):
        (positions, (attend,)), new = cache.read_tokens(), qkv(len(rows))
        assert positions.tolist() == [[row[0].shape[1] for row in rows]]
        rows = [[torch.cat([x, y[:, [i]]], 1) for x, y in zip(row, new, strict=True)] for i, row in enumerate(rows)]
        reference = torch.cat([attention_in_float64(*row, True, None)[0][:, -1:] for row in rows], 1)
        assert_close(attend(*new).double(), reference, rtol=0, atol=1e-5)


def answers_of(ours, prompts, seeds, count):
    questions = train_vlm.Loader([prompts], ours.chat, ours.images, ours.args)([0])
    generators = [order.generator(seed) for seed in seeds]
    sampling = train_vlm.sampling_for(ours.chat, ours.args, top_k=0)
    return train_vlm.answer_all(ours.model, ours.images.look(questions), count, generators, sampling, dist.Mesh())


@pytest.mark.parametrize("temperature", [0, 1])
def test_generation_answers_are_the_same_alone_and_in_any_batch(tiny_vlm, chats, temperature):
    ours = open_vlm(tiny_vlm, "--stage grpo --max-new-tokens 20")
    ours.args.temperature = temperature
    prompts = vlm_samples(ours, chats)
    ours.chat.end = answers_of(ours, prompts[:1], [0], 3)[0][4]  # so that some answers end early
    alone = [answers_of(ours, [prompt], [i], 3) for i, prompt in enumerate(prompts)]
    for chosen in [0, 1, 2, 3, 4, 5], [4, 0], [3, 5, 1]:
        together = answers_of(ours, [prompts[i] for i in chosen], chosen, 3)
        assert together == [answer for i in chosen for answer in alone[i]]
    answers = [answer for group in alone for answer in group]
    assert len(answers[0]) <= 5 and max(map(len, answers)) == 20
    assert all(ours.chat.end not in answer[:-1] for answer in answers)
    assert len(set(map(tuple, answers))) == (18 if temperature else 6)


def test_generation_chooses_from_transformers_logits(tiny_vlm, chats, monkeypatch):
    ours, theirs, seen = open_vlm(tiny_vlm, "--stage grpo --max-new-tokens 4"), their_vlm(tiny_vlm), []
    prompts, choose = vlm_samples(ours, chats)[:3], generation.choose
    monkeypatch.setattr(generation, "choose", lambda logits, *rest: seen.append(logits) or choose(logits, *rest))
    for row, answer in enumerate(answers_of(ours, prompts, range(3), count=2)):
        prompt = prompts[row // 2]
        whole = prompt._replace(tokens=np.array([*prompt.tokens, *answer[:-1]]))
        reference = theirs(**their_vlm_inputs(whole)).logits[0, -len(answer) :]
        assert_close(torch.stack(seen)[: len(answer), row], reference, rtol=1e-4, atol=1e-4)


def test_generation_a_grpo_step_reads_its_prompts_once_and_adds_a_token_to_all_answers(
    vlm, rewards, tmp_path, unprobed
):
    passes = []

    def note(module, inputs):
        if isinstance(module, train_vlm.SmolVLM):
            passes.append(inputs[0].tokens.numel())

    with pytest.MonkeyPatch.context() as patch, torch.nn.modules.module.register_module_forward_pre_hook(note):
        patch.setattr(dist.Run, "eval_due", False)
        train_vlm.main(vlm(tmp_path, rewards, "--steps 1 --batch-size 6 --max-new-tokens 20"))
    prompts, *tokens, compared, reference, policy = passes
    assert compared == prompts + 6 * 19  # one answer to each, by the full pass
    assert tokens == [6 * 3] * 19 and 3 * prompts < reference == policy <= 3 * (prompts + 6 * 20)


@pytest.mark.parametrize(("ends_at", "looks", "passes"), [(99, 2, 39), (3, 1, 15), (20, 2, 31)])
def test_generation_on_a_gpu_the_host_looks_once_a_stretch(monkeypatch, ends_at, looks, passes):
    class Elsewhere(torch.Tensor):
        is_cpu = False

    def advance(tokens):
        given.append(tokens)
        return torch.eye(2)[[int(len(given) == ends_at)]].as_subclass(Elsewhere)

    given, looked, all_ended = [], [], generation.all_ended
    monkeypatch.setattr(generation, "all_ended", lambda *inputs: looked.append(1) or all_ended(*inputs))
    first, sampling = torch.eye(2)[:1].as_subclass(Elsewhere), generation.Sampling(40, 0, 0, 2, end=1)
    (answer,) = generation.draw(first, advance, [order.generator(0)], sampling, dist.Mesh())
    assert answer == ([0] * ends_at + [1])[:40] and (len(looked), len(given)) == (looks, passes)
