"""Which fields are used, refused and ignored."""

from typing import get_args

import pytest
from openai.types import (
    CompletionCreateParams,
    EmbeddingCreateParams,
    ImageEditParams,
    ImageGenerateParams,
    VideoCreateParams,
    chat,
)

from omni_pipelines.dialects.http_fields import WARNING_HEADER, Fields
from omni_pipelines.dialects.openai import ChatBody, CompletionBody, EmbeddingBody
from omni_pipelines.dialects.vllm_omni_fields import FIELDS, MEDIA

ROUTES = {"media": (FIELDS, MEDIA)}
ROUTES |= {"chat": (ChatBody.names(), ChatBody.dialect), "completion": (CompletionBody.names(), CompletionBody.dialect)}
ROUTES |= {"embedding": (EmbeddingBody.names(), EmbeddingBody.dialect)}


def read(route, **given):
    return Fields(given.items(), *ROUTES[route])


@pytest.mark.parametrize(
    ("route", "parameters"),
    [
        ("media", ImageGenerateParams),
        ("media", ImageEditParams),
        ("media", VideoCreateParams),
        ("chat", chat.CompletionCreateParams),
        ("completion", CompletionCreateParams),
        ("embedding", EmbeddingCreateParams),
    ],
)
def test_every_field_of_openais_client_is_used_refused_or_known_to_be_harmless(route, parameters):
    known, dialect = ROUTES[route]
    names = {name for variant in get_args(parameters) or [parameters] for name in variant.__annotations__}
    assert "model" in names
    assert not names - {*known, *dialect.aliases, *dialect.fixed, *dialect.harmless}


@pytest.mark.parametrize("route", ROUTES)
def test_every_alias_leads_somewhere(route):
    known, dialect = ROUTES[route]
    assert not set(dialect.aliases.values()) - {*known, *dialect.fixed}


@pytest.mark.parametrize(
    ("route", "name", "meant"),
    [
        ("media", "sede", "seed"),
        ("media", "Seed", "seed"),
        ("media", "negativePrompt", "negative_prompt"),
        ("media", "num-frames", "num_frames"),
        ("media", "num_inference_step", "num_inference_steps"),
        ("media", "denoising_strength", "strength"),
        ("media", "guardrail", "guardrails"),
        ("media", "extra_param", "extra_params"),
        ("chat", "temp", "temperature"),
        ("chat", "rep_penalty", "repetition_penalty"),
        ("chat", "topk", "top_k"),
        ("completion", "logit_bais", "logit_bias"),
        ("embedding", "dimension", "dimensions"),
    ],
)
def test_a_near_miss_is_refused_with_the_field_that_was_meant(route, name, meant):
    with pytest.raises(ValueError, match=f"^`{name}` is not a field here. Did you mean `{meant}`"):
        read(route, **{name: 1})


@pytest.mark.parametrize("route", ROUTES)
def test_a_clients_own_notes_are_ignored_and_named(route):
    notes = {"tags": ["a"], "trace_id": "7", "prompt_id": 1, "name": "x", "client": {"version": 2}, "timeout": 5}
    fields = read(route, **notes, metadata={"model": "x"}, user="ann", model=None)
    assert not fields
    assert fields.headers == {WARNING_HEADER: f"These fields were ignored: {', '.join(notes)}."}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"attachment": b"\x89PNG"}, "its file would not be used"),
        ({"attachments": [{"href": "data:image/png;base64,AAAA"}]}, "its file would not be used"),
        ({"options": {"steps": 3}}, "Send `steps` beside it"),
        ({f"note{index}": 1 for index in range(65)}, "more than 64 unknown fields"),
        ({"seed": 1, "n": "2", "count": 3}, "`count` and `n` disagree"),
        ({"partial_images": "2"}, "`partial_images` can only be false"),
        ({"latents": [[0.5]]}, "`latents` is not supported"),
    ],
)
def test_what_would_be_lost_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        read("media", **given)


def test_values_agree_whatever_their_encoding_but_texts_have_to_be_equal():
    given = [("enable_sound", "True"), ("sound_gen", True), ("fps", "24.0"), ("frame_rate", 24), ("size", "")]
    assert Fields(given, *ROUTES["media"]) == {"enable_sound": "True", "fps": "24.0"}
    with pytest.raises(ValueError, match="`prompt` is given twice"):
        Fields([("prompt", "a Polish cube"), ("prompt", "a polish cube")], *ROUTES["media"])


def test_another_servers_defaults_are_taken_without_a_warning():
    fields = read("chat", logit_bias={}, use_beam_search=False, length_penalty=1.0, modalities=["text"], bad_words=[])
    assert not fields and not fields.headers
