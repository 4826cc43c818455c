"""Decoding under a JSON schema, checked by jsonschema."""

import json
import math

import jsonschema
import pydantic
import pytest
import torch

from omni_pipelines import TextPipeline, Upsampler
from omni_pipelines.cosmos3.upsampling.caption_schema import IMAGE_FORM, VIDEO_FORM, schema_of
from tests.helpers.llms import SMOLLM


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "maxLength": 12}
SCHEMAS = {
    "Invent a person.": record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "Is 'I love it' positive?": record(label={"enum": ["positive", "negative", "süß 😀"]}, sure={"type": "boolean"}),
    "List some fruits.": {"type": "array", "items": WORD, "minItems": 2, "maxItems": 3},
    "Give a date and a code.": record(
        day={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}
    ),
    "Give a point.": record(at={"$ref": "#/$defs/point"}, note={"anyOf": [WORD, {"type": "null"}]})
    | {"$defs": {"point": record(x={"type": "integer", "minimum": -9, "maximum": 9})}},
}


@pytest.fixture
def llm(llm_folder):
    return TextPipeline.from_pretrained(llm_folder("qwen3", max_position_embeddings=8192, num_hidden_layers=1))


def test_sampled_answers_of_smollm2_validate():
    llm = TextPipeline.from_pretrained(SMOLLM, dtype=torch.float32)
    asked = list(SCHEMAS.items()) * 10
    chats = [[{"role": "user", "content": f"{question} Answer in JSON."}] for question, _ in asked]
    output = llm(chats, each=[{"json_schema": schema} for _, schema in asked], temperature=1.0, seed=0)
    for text, (_, schema) in zip(output.texts, asked, strict=True):
        jsonschema.validate(json.loads(text), schema)
    assert set(output.finish_reasons) == {"stop"} and len(set(output.texts)) > 30


def test_a_schema_comes_before_top_k_and_leaves_neighbours_and_logprobs_alone(llm):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        is_red: bool

    sampled = {"top_k": 2, "temperature": 1.0, "logprobs": 3, "max_new_tokens": 30}
    free = llm("a", seed=2, **sampled)
    both = llm(["a", "a"], seed=[1, 2], each=[{"json_schema": Verdict, "ignore_eos": True}, {}], **sampled)
    Verdict.model_validate_json(both.texts[0])
    assert both.token_ids[1] == free.token_ids[0]
    assert both.logprobs[0][0].top == pytest.approx(free.logprobs[0][0].top, abs=1e-4)
    assert [step.token_id for step in both.logprobs[0]] == both.token_ids[0]
    assert sum(map(math.exp, free.logprobs[0][0].top.values())) < 1 and llm("a").logprobs is None
    assert json.loads("".join(llm.stream("a", json_schema='{"enum": ["é😀"]}'))) == "é😀"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "cannot be enforced.*uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be enforced"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": [1]}, "should be a JSON schema"),
        ({"json_schema": {"enum": ["a" * 100_000]}}, "OMNI_MAX_PROMPT_CHARACTERS"),
        ({"logprobs": 21}, "`logprobs`"),
    ],
)
def test_faulty_settings(llm, settings, message):
    with pytest.raises(ValueError, match=message):
        llm("a", **settings)


@pytest.mark.parametrize("settings", [{"json_schema": {}}, {"logprobs": 1}])
def test_block_diffusion_refuses(settings):
    with pytest.raises(ValueError, match="needs an autoregressive model"):
        TextPipeline.from_pretrained("mini-text")("a", **settings)


@pytest.mark.parametrize(("seconds", "form"), [(None, IMAGE_FORM), (2.0, VIDEO_FORM)], ids=["image", "video"])
def test_even_a_random_model_writes_a_caption_with_every_key(llm, seconds, form):
    jsonschema.validate(form, schema_of(form))
    closing_ids = llm.tokenizer.convert_tokens_to_ids(['"', '",', "]"])

    def end_strings_and_lists_soon(_module, _inputs, logits):
        logits[:, closing_ids] += 8

    llm.model.lm_head.register_forward_hook(end_strings_and_lists_soon)
    (caption,) = Upsampler(llm, temperature=1.5, presence_penalty=0)(["a cube"], seeds=[0], seconds=seconds)
    assert list(json.loads(caption)) == list(form)


def test_a_caption_that_is_cut_short_is_an_error(llm):
    with pytest.raises(ValueError, match="cut off"):
        Upsampler(llm, max_new_tokens=40)(["a cube"], seeds=[0])
