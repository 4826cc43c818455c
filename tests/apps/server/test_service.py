"""Which model answers the text routes, and which adapters a client may choose."""

from safetensors.torch import save_file

from omni_pipelines import TextPipeline
from tests.helpers.adapters import random_adapter
from tests.helpers.checkpoints import load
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


def test_adapters_whose_files_have_the_same_name_can_each_be_chosen(folder_of, tmp_path):
    pipe = load(folder_of("nano"))
    for seed in range(2):
        (folder := tmp_path / str(seed)).mkdir()
        save_file(random_adapter(seed), folder / "style.safetensors")
        pipe.load_lora_weights(folder / "style.safetensors")
    with serving(pipe) as client:
        names = client.get("/v1/models").json()["data"][0]["adapters"]
        assert names == ["style (default_0)", "style (default_1)"]
        small = {"size": "32x32", "num_inference_steps": 1, "seed": 0}
        first, second = (client.draw(**small, lora=name).json()["data"] for name in names)
        assert first != second
        assert client.draw(**small, lora="style").status_code == 400
