import json
from types import SimpleNamespace

import pytest
import torch

from omni_pipelines import (
    Cosmos3VideoPipeline,
    TextPipeline,
    UnsafeContentError,
    Upsampler,
    read_metadata,
    render_batch,
)
from omni_pipelines.apps.cli import main
from omni_pipelines.text.replies import ReplyReader

SMALL = {"height": 32, "width": 32, "num_inference_steps": 2}
CAPTION = {"subjects": [{"description": "a cube"}], "context": "a test"}


class Scripted(TextPipeline):
    """No model here can write a real caption, so this reasoner gives a fixed answer."""

    @classmethod
    def answering(cls, pipe, answer):
        llm = cls.from_pipe(pipe)
        llm.answer, llm.asked = answer, []
        return llm

    def __call__(self, chats, **settings):
        self.asked += [chat[0]["content"] for chat in chats]
        self.settings = settings
        answer = ReplyReader().read(self.answer).answer
        return SimpleNamespace(answers=[answer] * len(chats), finish_reasons=["stop"] * len(chats))


def test_a_json_caption_is_used_returned_and_saved(pipe, tmp_path):
    llm = Scripted.answering(pipe, f"<think>{{hm}}</think>\n```json\n{json.dumps(CAPTION, indent=1)}\n```")
    result = pipe(["a {form} cube", {"context": "given"}], upsample=Upsampler(llm), seed=0, **SMALL)
    assert result.captions == [json.dumps(CAPTION), '{"context": "given"}']
    assert result.images == pipe([CAPTION, {"context": "given"}], seed=0, **SMALL).images
    assert read_metadata(result.save(tmp_path / "a.png")[0])["settings"]["prompt"] == result.captions[0]
    assert (
        len(llm.asked) == 1 and llm.asked[0].endswith("a picture:\na {form} cube") and "quadrant_scan" in llm.asked[0]
    )
    assert "quadrant_scan" in llm.settings["json_schema"]["properties"]
    Cosmos3VideoPipeline.from_pipe(pipe)(
        "a", "", upsample=Upsampler(llm, "{medium}: {prompt}"), num_frames=5, fps=10, **SMALL
    )
    assert llm.asked[1] == "a clip of 0.5 seconds: a"
    assert "json_schema" not in llm.settings


@pytest.mark.parametrize("answer", ["", "A nice cube.", '{"subjects": [', '{"context": null}'])
def test_no_caption_is_an_error(pipe, answer):
    with pytest.raises(ValueError, match="no caption"):
        pipe("a cube", upsample=Upsampler(Scripted.answering(pipe, answer)), **SMALL)


@pytest.mark.parametrize("prompts", ["a", ["a cube", "a cone"]])
def test_an_upsampler_takes_a_list_of_prompts_with_a_seed_for_each(pipe, prompts):
    with pytest.raises(ValueError, match="`prompts` should be a list"):
        Upsampler(Scripted.answering(pipe, json.dumps(CAPTION)))(prompts, seeds=[0])


def test_the_language_model_gets_the_calls_cache_salt(pipe):
    llm = Scripted.answering(pipe, json.dumps(CAPTION))
    pipe("a cube", upsample=Upsampler(llm), cache_salt="ann", **SMALL)
    assert llm.settings["cache_salt"] == "ann"


def test_true_means_the_models_own_reasoner(pipe):
    passes = []
    pipe.transformer.lm_head.register_forward_hook(lambda *_: passes.append(1))
    pipe.transformer.lm_head.weight[pipe.text_tokenizer.convert_tokens_to_ids(['"', '",'])] *= 30  # short strings
    result = pipe("a cube", upsample=True, seed=0, **SMALL)
    assert passes and "upsample" in result.stats.seconds and "quadrant_scan" in json.loads(result.captions[0])


def test_each_sample_gets_the_caption_of_its_own_seed(pipe):
    eight_letters = {"type": "string", "minLength": 8, "maxLength": 8}
    upsampler = Upsampler(TextPipeline.from_pipe(pipe), "{prompt}", plain_text=True, json_schema=eight_letters)
    both = pipe("a cube", upsample=upsampler, seed=4, num_images_per_prompt=2, **SMALL)
    assert both.captions[0] != both.captions[1] == pipe("a cube", upsample=upsampler, seed=5, **SMALL).captions[0]
    assert len(pipe(["a", "b"], upsample=upsampler, generator=torch.Generator(), **SMALL).captions) == 2


def test_the_safety_checker_sees_the_caption(pipe):
    pipe.safety_checker = SimpleNamespace(check_text_safety=lambda text: "blood" not in text)
    with pytest.raises(UnsafeContentError):
        pipe("a cube", upsample=Upsampler(Scripted.answering(pipe, "blood"), plain_text=True), **SMALL)


def test_mini_text_from_the_command_line_and_in_a_batch(ours, tmp_path):
    expected = ours("mini")("a red cube", upsample=TextPipeline.from_pretrained("mini-text"), num_inference_steps=1)
    assert main(["generate", "a red cube", "--upsample", "--steps", "1", "-o", str(tmp_path / "a.png")]) == 0
    render_batch([{"name": "b", "prompt": "a red cube", "upsample": "yes", "steps": 1}], tmp_path / "batch", "mini")
    for name in ("a.png", "batch/b.png"):
        assert read_metadata(tmp_path / name)["settings"]["prompt"] == expected.captions[0] != "a red cube"


def test_captions_can_be_written_without_rendering(ours):
    mini, arguments = ours("mini"), {"seed": 3, "num_images_per_prompt": 2, "num_inference_steps": 1}
    rendered = mini("a cube", upsample=True, **arguments)
    assert mini.write_captions("a cube", callback_on_step_end=pytest.fail, **arguments) == rendered.captions
    with pytest.raises(ValueError, match="needs `upsample`"):
        mini.write_captions("a cube", upsample=False)
