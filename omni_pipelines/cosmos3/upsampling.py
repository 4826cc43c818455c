"""Prompt upsampling: a language model turns a short prompt into the long caption that Cosmos3 was trained on."""

import json
import re
import warnings
from collections.abc import Sequence
from threading import Event
from typing import Any

from omni_pipelines.spec.prompts import json_object
from omni_pipelines.text.pipeline import TextPipeline

_SUBJECT = {
    "description": "what it is",
    "appearance_details": "materials, colours, textures",
    "relationship": "to the other subjects",
    "location": "in the frame",
    "relative_size": "in the frame",
    "orientation": "which way it faces",
    "pose": "",
    "number_of_subjects": 1,
}
_SCENE = {
    "background_setting": "the place, and what lies behind the subjects",
    "lighting": {"conditions": "", "direction": "", "shadows": "", "illumination_effect": ""},
    "aesthetics": {"composition": "", "color_scheme": "", "mood_atmosphere": "", "patterns": ""},
    "cinematography": {"framing": "", "camera_angle": "", "depth_of_field": "", "focus": "", "lens_focal_length": ""},
    "style_medium": "such as photograph, 3D render or oil painting",
    "artistic_style": "",
    "context": "what is going on, and why",
    "text_and_signage_elements": ["only lettering that the request asks for, quoted exactly"],
}
IMAGE_FORM = {
    "subjects": [_SUBJECT],
    "subject_details": {"a name for each notable part": "a close look at it"},
    **_SCENE,
    "quadrant_scan": dict.fromkeys(("top_left", "top_right", "bottom_left", "bottom_right", "absolute_center"), ""),
    "comprehensive_t2i_caption": "the whole picture in one paragraph",
}
VIDEO_FORM = {
    "subjects": [_SUBJECT | {"action": "what it does", "state_changes": "how it changes"}],
    **_SCENE,
    "cinematography": {"camera_motion": "", **_SCENE["cinematography"]},  # type: ignore[dict-item]
    "actions": [{"time": "0:00-0:02", "description": ""}],
    "segments": [{"segment_index": 0, "time_range": "0:00-0:02", "description": "", "key_changes": "", "camera": ""}],
    "transitions": [],
    "temporal_caption": "the whole clip in one paragraph, in the order of events",
}
# The request comes last, so that the text before it is a shared prefix that the K/V cache can reuse.
INSTRUCTION = """\
You write captions for a generator of pictures and clips. Turn the request below into a full caption.
Keep every object, colour, number, position and quoted word that it gives. Where it is silent, choose concrete and \
plausible details, and add no subject of your own. Describe only what can be seen, in English and the present tense.
Answer with one JSON object and nothing else. Give it the keys of this form, with your own text for each value:
{form}
The request is for {medium}:
{prompt}"""
_SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}


class Upsampler:
    """Expands short prompts into captions with a language model.

    Defaults come from the model's `omni_defaults.json`, or else are those that suit Cosmos3's reasoner.

    Args:
        instruction: The user's message. `{prompt}`, `{medium}` and `{form}` in it are filled in.
        plain_text: The model writes prose, so its answer is not checked for being a JSON caption.
        settings: For the `TextPipeline`'s call.
    """

    def __init__(
        self, llm: TextPipeline, instruction: str | None = None, *, plain_text: bool | None = None, **settings: Any
    ) -> None:
        own: dict[str, Any]
        if llm.upsampling:
            own = dict(llm.upsampling)
        else:
            own = _SAMPLING | {"max_new_tokens": min(4096, llm.max_positions // 2)}
        own_instruction = own.pop("instruction", INSTRUCTION)
        own_plain_text = own.pop("plain_text", False)
        self.llm = llm
        self.settings = own | llm.defaults | settings
        self.instruction = own_instruction if instruction is None else instruction
        self.plain_text = own_plain_text if plain_text is None else plain_text
        if "{prompt}" not in self.instruction:
            raise ValueError("`instruction` needs {prompt} where the user's prompt goes.")

    def __call__(
        self, prompts: Sequence[str], *, seeds: Sequence[int], seconds: float | None = None, cancel: Event | None = None
    ) -> list[str]:
        """A caption for each prompt; `seconds` is a clip's length. A JSON caption is left as it is."""
        captions = list(prompts)
        short = [n for n, prompt in enumerate(prompts) if json_object(prompt) is None]
        if not short:
            return captions

        chats = [[{"role": "user", "content": self._ask(prompts[n], seconds)}] for n in short]
        settings: dict[str, Any] = {"seed": [seeds[n] for n in short], **self.settings}
        output = self.llm(chats, cancel=cancel, **settings)
        for n, answer in zip(short, output.texts, strict=True):
            caption = self._caption(answer)
            if caption is None:
                warnings.warn(
                    f"Upsampling gave no caption for {prompts[n][:60]!r}, so it is used as it is.", stacklevel=2
                )
            else:
                captions[n] = caption
        return captions

    def _ask(self, prompt: str, seconds: float | None) -> str:
        if seconds is None:
            medium = "a picture"
            form = json.dumps(IMAGE_FORM)
        else:
            medium = f"a clip of {seconds:.1f} seconds"
            form = json.dumps(VIDEO_FORM)
        values = {"prompt": prompt, "medium": medium, "form": form}
        return re.sub(r"\{(prompt|medium|form)\}", lambda name: values[name[1]], self.instruction)

    def _caption(self, answer: str) -> str | None:
        """The caption in the model's answer, or None if it has no usable one."""
        after_thinking = answer.rpartition("</think>")[2]
        answer = after_thinking.partition("<think>")[0].strip()  # also drops thinking that was cut off
        if self.plain_text:
            return answer or None

        # Take only the outermost braces, since the model may wrap its JSON in a code fence.
        start = answer.find("{")
        end = answer.rfind("}") + 1
        caption = json_object(answer[start:end]) or {}
        subjects = caption.get("subjects")
        repeats_the_form = subjects in (IMAGE_FORM["subjects"], VIDEO_FORM["subjects"])
        has_content = subjects or caption.get("background_setting")
        if repeats_the_form or not has_content:
            return None
        return json.dumps(caption)
