"""Tools' results reach the model whole, and in the order of their calls."""

import json

import pytest

from omni_pipelines import ArgumentError
from tests.helpers.media import smooth_frames
from tests.helpers.tool_calls import CHAT, GRIPPED, MOVED, TEMPLATES, load_caller

# Like Qwen3's template, this one leaves out any content that is not text.
TEXT_ONLY = TEMPLATES["json"].replace("+ m.content +", "+ (m.content if m.content is string else '') +")
CALLS = {"role": "assistant", "tool_calls": [{"id": "a", "function": MOVED}, {"id": "b", "function": GRIPPED}]}


@pytest.fixture(scope="module")
def llm(llm_folder):
    return load_caller(llm_folder("qwen3-vl"), TEXT_ONLY, tags=[])


def result(call_id, content="Done."):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.mark.parametrize("data", [{"métres": 0.4}, 0.4, False, [], [1], [{"text": "A page.", "score": 0.4}]])
def test_a_result_that_is_data_is_shown_as_json(llm, data):
    as_text = json.dumps(data, ensure_ascii=False)
    ids, expected = (llm.encode([*CHAT, CALLS, result("a", content), result("b")]) for content in (data, as_text))
    assert ids == expected and as_text in llm.tokenizer.decode(ids)


def test_results_and_their_images_are_put_in_the_order_of_their_calls(llm):
    first, second = ([{"type": "image", "image": frame}, {"text": "Seen."}] for frame in smooth_frames(2))
    results = [result("a", first), result("b", second)]
    llm([*CHAT, CALLS, *results], max_new_tokens=1)
    again = llm([*CHAT, CALLS, *reversed(results)], max_new_tokens=1)
    assert again.reused_tokens[0] == again.prompt_tokens[0] - 1


@pytest.mark.parametrize("ids", ["b", "ac", "aab", "bb"])
def test_each_call_needs_one_result(llm, ids):
    with pytest.raises(ArgumentError, match="needs one result"):
        llm.encode([*CHAT, CALLS, *map(result, ids)])
