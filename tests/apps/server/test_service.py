"""Which model answers the text routes."""

from omni_pipelines import TextPipeline
from tests.helpers.serving import serving


def test_a_model_that_cannot_write_asks_for_a_language_model(ours, llm_folder):
    bodies = {
        "chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "stream": True},
        "completions": {"prompt": "Once", "max_tokens": 1},
        "embeddings": {"input": "Once"},
    }
    with (
        serving(ours("mini")) as alone,
        serving(ours("mini"), TextPipeline.from_pretrained(llm_folder("qwen2"))) as both,
    ):
        for path, body in bodies.items():
            reply = alone.post(f"/v1/{path}", json=body)
            assert reply.status_code == 400 and "--llm" in reply.text
            assert both.post(f"/v1/{path}", json=body).ok
