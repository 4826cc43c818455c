"""Chat, completions and embeddings, through OpenAI's client."""

import base64
import io
import json

import openai
import pytest
import torch
from pydantic import BaseModel

from omni_pipelines import KVCacheConfig, TextPipeline
from tests.helpers.checkpoints import assert_close
from tests.helpers.media import smooth_frames, write_clip
from tests.helpers.serving import data_url, png, serving

CHAT = [{"role": "user", "content": "Name a planet."}]


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def llm(llm_folder):
    return TextPipeline.from_pretrained(llm_folder("qwen3-vl"))


@pytest.fixture(scope="module")
def client(llm, media):
    with serving(llm, allowed_local_media_path=media, served_model_name="tiny") as running:
        yield running


def ask(client, messages=CHAT, **fields):
    reply = client.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 4} | fields)
    assert reply.ok, reply.text
    return reply.json()


def test_chat_equals_the_pipeline_whole_and_streamed(client, llm):
    shared = {"temperature": 0.8, "seed": 4}
    expected = llm([CHAT] * 2, max_new_tokens=12, logprobs=2, top_k=5, **shared)
    asked = {"model": "tiny", "messages": CHAT, "max_tokens": 12, "n": 2, "logprobs": True, "top_logprobs": 2}
    asked |= {"extra_body": {"top_k": 5, "modalities": ["text"]}, **shared}

    whole = client.openai.chat.completions.create(**asked)
    assert [choice.message.content for choice in whole.choices] == expected.texts
    assert [choice.finish_reason for choice in whole.choices] == expected.finish_reasons
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(llm.encode(CHAT)), 24)
    tokens = whole.choices[1].logprobs.content
    assert [token.logprob for token in tokens] == pytest.approx([x.logprob for x in expected.logprobs[1]], abs=1e-4)
    assert bytes(byte for token in tokens for byte in token.bytes).decode(errors="replace") == expected.texts[1]

    chunks = list(client.openai.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True}))
    own = [choice for chunk in chunks for choice in chunk.choices if choice.index == 1]
    assert (
        own[0].delta.role == "assistant"
        and own[0].logprobs is None
        and own[-1].finish_reason == "length"
        and len(own) > 3
    )
    assert "".join(choice.delta.content for choice in own) == expected.texts[1]
    assert [token.token for choice in own[1:-1] for token in choice.logprobs.content] == [x.token for x in tokens]
    assert chunks[-1].usage.completion_tokens == 24


def test_an_answer_keeps_to_its_response_format(client):
    class Verdict(BaseModel):
        is_round: bool

    reply = client.openai.chat.completions.parse(model="tiny", messages=CHAT, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed.is_round, bool)


def test_the_cookbooks_questions_on_an_image_and_a_video(client, llm, media):
    (picture,), clip = smooth_frames(1, 16, 16), write_clip(media / "clip.mp4", smooth_frames(16, 16, 16), fps=4)
    text = {"type": "text", "text": "What is this?"}
    parts = [{"type": "image_url", "image_url": {"url": data_url(png(picture))}}]
    parts += [{"type": "video_url", "video_url": {"url": clip.as_uri()}}, text]
    options = {"mm_processor_kwargs": {"fps": 4, "do_sample_frames": True}, "repetition_penalty": 1.0}
    name = client.openai.models.list().data[0].id
    messages = [{"role": "user", "content": parts}]
    reply = client.openai.chat.completions.create(model=name, messages=messages, max_tokens=8, extra_body=options)

    own = [{"type": "image", "image": picture}, {"type": "video", "video": clip, "fps": 4}, text]
    expected = llm([{"role": "user", "content": own}], max_new_tokens=8)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (expected.texts[0], *expected.prompt_tokens)


def test_completions(client, llm):
    prompts = ["A red cube", "A cone"]
    expected = llm(prompts, max_new_tokens=16).texts
    reply = client.openai.completions.create(model="tiny", prompt=prompts, echo=True)
    assert [choice.text for choice in reply.choices] == [a + b for a, b in zip(prompts, expected, strict=True)]
    chunks = list(client.openai.completions.create(model="tiny", prompt=llm.encode("A cone"), logprobs=1, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[1]
    assert sum(len(chunk.choices[0].logprobs.tokens) for chunk in chunks[:-1]) == 16


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_embeddings(client, llm, encoding):
    reply = client.openai.embeddings.create(model="tiny", input=["a", "a cone"], dimensions=8, encoding_format=encoding)
    assert_close(torch.tensor([one.embedding for one in reply.data]), llm.embed(["a", "a cone"], dimensions=8), 1e-5)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"regex": "a+"}, "regex"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "add_generation_prompt"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"guardrails": True}, "guardrails"),
        ({"temprature": 0.5}, "temprature"),
        ({"skip_special_tokens": False}, "skip_special_tokens"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "max_completion_tokens"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "reasoning_effort"),
        ({"stream_options": {"include_usge": True}}, "include_usge"),
        ({"response_format": {"type": "json_object", "schema": {"enum": [1]}}}, "schema"),
        ({"mm_processor_kwargs": {"do_resize": False}}, "do_resize"),
        ({"messages": [{"role": "user", "content": "Hi", "images": ["AAAA"]}]}, "images"),
        ({"max_completion_tokens": 600}, "max_completion_tokens"),
        ({"max_tokens": 600}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"model": "another"}, "model"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "image": __file__}]}]}, "image_url"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}, "response_format"),
    ],
)
def test_a_refusal_names_its_field(client, fields, param, stream):
    reply = client.post("/v1/chat/completions", data=json.dumps({"messages": CHAT, "stream": stream} | fields))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_forms_numbers_are_coerced_but_its_texts_are_not(client, llm):
    fields = {"prompt": "7", "max_tokens": "3", "temperature": "0.5", "seed": "1", "ignore_eos": "true"}
    (choice,) = client.post("/v1/completions", data=fields).json()["choices"]
    assert choice["text"] == llm("7", max_new_tokens=3, temperature=0.5, seed=1, ignore_eos=True).texts[0]


def test_the_pipelines_own_names_are_fields(client):
    assert ask(client, max_tokens=None, max_new_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    assert ask(client, extra_body={"json_schema": {"enum": [7]}})["choices"][0]["message"]["content"].strip() == "7"


@pytest.mark.parametrize("path", ["completions", "completions?stream=true", "embeddings"])
def test_an_unknown_field_is_named_in_a_header(client, path):
    fields = {"input" if path == "embeddings" else "prompt": "A cone", "user": "ann", "trace": 7}
    assert client.post(f"/v1/{path}", json=fields).headers["X-Omni-Warning"] == "These fields were ignored: trace."


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("completions", {"prompt": [5] * 600}),
        ("completions", {"prompt": "a" * 10**5, "stream": True}),
        ("embeddings", {"input": [5] * 600}),
        ("chat/completions", {"messages": CHAT, "max_tokens": 600}),
    ],
)
def test_a_text_that_is_too_long_has_openais_code(client, path, fields):
    assert client.post(f"/v1/{path}", json=fields).json()["error"]["code"] == "context_length_exceeded"


def test_seed_minus_one_is_random_and_other_negative_seeds_are_not(client):
    def answers(seed):
        prompts = {"prompt": "A cone", "temperature": 5, "seed": seed, "ignore_eos": True}
        return {client.post("/v1/completions", json=prompts).json()["choices"][0]["text"] for _ in range(2)}

    assert (len(answers(-1)), len(answers(-2))) == (2, 1)


def test_a_last_message_of_the_assistant_is_continued_only_on_request(client, llm):
    chat = [*CHAT, {"role": "assistant", "content": "It is"}]
    for continues in (False, True):
        fields = {"continue_final_message": True, "add_generation_prompt": False} if continues else {}
        expected = llm.tokenizer.apply_chat_template(
            chat, continue_final_message=continues, add_generation_prompt=not continues
        )
        assert ask(client, chat, **fields)["usage"]["prompt_tokens"] == len(expected["input_ids"])


def test_thinking_is_switched_and_kept_apart_from_the_answer(llm_folder):
    thinker = TextPipeline.from_pretrained(llm_folder("qwen3"))
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    opening = "<|im_start|>assistant\n{{ '<think></think>' if enable_thinking is false else '<think>' }}"
    thinker.tokenizer.chat_template = turns + opening
    thought = thinker(CHAT, max_new_tokens=4).texts[0].strip()
    answer = thinker(CHAT, max_new_tokens=4, chat_template_kwargs={"enable_thinking": False}).texts[0].strip()
    with serving(thinker) as client:
        switches = [{"reasoning_effort": "high"}, {"reasoning_effort": "none"}, {"enable_thinking": False}]
        thinking, *others = (ask(client, **switch)["choices"][0]["message"] for switch in switches)
        chunks = client.openai.chat.completions.create(model="", messages=CHAT, max_tokens=4, stream=True)
        streamed = "".join(getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks)
    assert (thinking["reasoning_content"].strip(), streamed.strip(), thinking["content"]) == (thought, thought, "")
    assert [(message["content"].strip(), "reasoning_content" in message) for message in others] == [(answer, False)] * 2


def test_a_parts_own_options_win_over_those_of_the_request(client, llm):
    frames = smooth_frames(6, 64, 64)
    image = {"type": "image_url", "image_url": {"url": data_url(png(frames[0])), "max_pixels": 32 * 32}}
    jpegs = [io.BytesIO() for _ in frames]
    for frame, jpeg in zip(frames, jpegs, strict=True):
        frame.save(jpeg, "JPEG")
    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(jpeg.getvalue()).decode() for jpeg in jpegs)
    video = {"type": "video_url", "video_url": {"url": url}, "nframes": 4}
    shared = {"size": {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}, "fps": 1}
    options = {"mm_processor_kwargs": shared, "media_io_kwargs": {"video": {"num_frames": -1}}}
    reply = ask(client, [{"role": "user", "content": [image, video]}], **options)

    own = [{"type": "image", "image": frames[0], "max_pixels": 32 * 32}]
    own += [{"type": "video", "video": url, "nframes": 4, "size": shared["size"]}]
    expected = llm([{"role": "user", "content": own}], max_new_tokens=4)
    assert reply["usage"]["prompt_tokens"] == expected.prompt_tokens[0]
    assert reply["choices"][0]["message"]["content"] == expected.texts[0]


@pytest.mark.parametrize("first", ["completions", "embeddings"])
def test_callers_share_no_cached_prefix(client, first):
    ids = list(range(30, 100) if first == "completions" else range(100, 170))

    def cached_tokens(name, **fields):
        body, headers = {"prompt": [*ids, 1], "max_tokens": 1} | fields, {"Authorization": f"Bearer {name}"}
        usage = client.post("/v1/completions", json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    body = {"prompt" if first == "completions" else "input": ids, "cache_salt": "shared"}
    assert client.post(f"/v1/{first}", json=body, headers={"Authorization": "Bearer ann"}).ok
    assert (cached_tokens("bob", cache_salt="shared"), cached_tokens("ann")) == (0, 0)
    assert cached_tokens("ann", cache_salt="shared") >= 64


def test_a_chat_without_a_limit_ends_where_the_cache_does(llm_folder):
    small = TextPipeline.from_pretrained(llm_folder("qwen3"), kv_cache_config=KVCacheConfig(max_tokens=64))
    with serving(small) as client:
        reply = client.post("/v1/chat/completions", json={"messages": CHAT, "ignore_eos": True}).json()
    assert reply["usage"]["total_tokens"] == 64


def test_a_language_model_alone_draws_nothing(client):
    assert "only a language model" in client.draw().json()["error"]["message"]


def test_cosmos3_chats_on_the_weights_that_draw(ours):
    expected = TextPipeline.from_pipe(ours("nano"))(CHAT, max_new_tokens=5).texts[0]
    with serving(ours("nano")) as client:
        reply = client.post("/v1/chat/completions", json={"messages": CHAT, "max_tokens": 5})
    assert reply.json()["choices"][0]["message"]["content"] == expected
