"""Reward and embedding models, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from omni_pipelines import TextPipeline
from tests.helpers.checkpoints import edit_json
from tests.helpers.llms import (
    in_every_state,
    load_llm,
    random_ids,
    rewritten,
    stock_llm,
)


def write_reward_model(base, target, architecture, outputs):
    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)).requires_grad_(False)
    rewritten(base, target, lambda weights: weights | head.state_dict(prefix="score."))
    edit_json(target / "config.json", architectures=[architecture], auto_map={"AutoModel": "theirs.Model"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<extra_0>"], special_tokens=True)
    tokenizer.save_pretrained(target)
    return head, tokenizer


def answered(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize("by_step", [False, True], ids=["reward", "process reward"])
def test_scores_equal_the_base_model_with_the_head(llm_folder, by_step, tmp_path, monkeypatch):
    base, name = llm_folder("qwen2"), "Qwen2ForProcessRewardModel" if by_step else "Qwen2ForRewardModel"
    head, tokenizer = write_reward_model(base, tmp_path / "a", name, 1 + by_step)
    steps = "Two and two<extra_0>are four, as we know.<extra_0>So<extra_0><extra_0>"
    chats = [answered("What are two and two?", steps), answered("What are two and two?", "Five.<extra_0> Done.")]
    expected = []
    for chat in chats:
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        if not by_step:  # There the token is text.
            ids = torch.tensor(
                [
                    TextPipeline.from_pretrained(
                        tmp_path / "a", chat_template_kwargs={"add_generation_prompt": False}
                    ).encode(chat)
                ]
            )
        scores = head(stock_llm(base).model(ids).last_hidden_state[0].detach())
        is_step = ids[0] == tokenizer.convert_tokens_to_ids("<extra_0>")
        expected.append(scores[is_step].softmax(1)[:, 1].tolist() if by_step else scores[-1].tolist())
    assert list(map(len, expected)) == ([4, 1] if by_step else [1, 1])

    def check(llm):
        assert llm.score(chats) == [pytest.approx(scores, rel=1e-4) for scores in expected]

    llm = TextPipeline.from_pretrained(tmp_path / "a")
    with pytest.raises(ValueError, match="Call its `score`"):
        llm("a")
    if by_step:
        with pytest.raises(ValueError, match="no step to score"):
            llm.score(answered("A user cannot end a step<extra_0>", "No."))
    in_every_state(tmp_path / "a", check, monkeypatch)


def write_embedder(base, target, mode="lasttoken"):
    rewritten(base, target, lambda ws: {k.removeprefix("model."): x for k, x in ws.items() if "lm_head" not in k})
    (target / "1_Pooling").mkdir()
    modes = {"pooling_mode_cls_token": False, f"pooling_mode_{mode}": True}
    (target / "1_Pooling/config.json").write_text(json.dumps(modes))
    return target


def test_embeddings_equal_transformers(llm_folder, tmp_path, monkeypatch):
    base, texts = llm_folder("qwen3"), ["a", "A red cube on a white table. " * 3, "A red cube on a white table."]
    llm = TextPipeline.from_pretrained(write_embedder(base, tmp_path / "a"))
    states = [stock_llm(base).model(**llm.tokenizer(text, return_tensors="pt")).last_hidden_state for text in texts]
    last = torch.stack([state[0, -1].detach() for state in states])

    def check(llm):
        torch.testing.assert_close(llm.embed(texts), F.normalize(last), atol=1e-5, rtol=1e-4)

    torch.testing.assert_close(llm.embed(texts[0], dimensions=8), F.normalize(last[:1, :8]), atol=1e-5, rtol=1e-4)
    assert llm.embed([]).shape == (0, 64)
    for call, message in [
        (lambda: llm("a"), "Call its `embed`"),
        (lambda: llm.score("a"), "needs a reward model"),
        (lambda: llm.embed("a", dimensions=65), "from 1 to 64"),
        (lambda: llm.embed([[1] * 513]), "512 positions"),
        (lambda: TextPipeline.from_pretrained(write_embedder(base, tmp_path / "b", "mean")).embed("a"), "made by mean"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    in_every_state(tmp_path / "a", check, monkeypatch)


def test_an_embedding_shares_passes_with_a_running_answer(llm_folder):
    llm, (prompt, text) = TextPipeline.from_pretrained(llm_folder("qwen3")), random_ids(20, 30)
    settings = {"max_new_tokens": 40, "ignore_eos": True}
    answer, embedding = llm(prompt, **settings).texts[0], llm.embed(text)
    llm.clear_cache()
    stream = llm.stream(prompt, **settings)
    first = next(stream)
    with ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(llm.embed, text).result(), embedding)
    assert first + "".join(stream) == answer


def test_next_token_logprobs_equal_transformers(llm_folder):
    folder, prompts, wanted = llm_folder("qwen3"), random_ids(40, 1), [7, 3, 7]
    llm = load_llm(folder, max_batch_tokens=16)
    rows = [stock_llm(folder)(torch.tensor([prompt])).logits[0, -1].log_softmax(0)[wanted] for prompt in prompts]
    torch.testing.assert_close(llm.next_token_logprobs(prompts, wanted), torch.stack(rows), atol=1e-4, rtol=0)
    for token_ids in ([], [-1], [10**6], ["a"]):
        with pytest.raises(ValueError, match="`token_ids` should be"):
            llm.next_token_logprobs(prompts, token_ids)
    with pytest.raises(ValueError, match="from left to right"):
        load_llm("mini-text").next_token_logprobs("a", [1])
