"""Prompt upsampling: a language model turns a short prompt into the long caption that Cosmos3 was trained on."""

import json
import re
from collections.abc import Mapping, Sequence
from threading import Event
from typing import Any

from omni_pipelines.cosmos3.upsampling.caption_schema import IMAGE_FORM, VIDEO_FORM, schema_of
from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.prompts import json_object
from omni_pipelines.text import thinking
from omni_pipelines.text.pipeline import TextPipeline

# Rewording this changes the caption that a seed gives.
# The request comes last, so that the text before it is a shared prefix that the K/V cache can reuse.
INSTRUCTION = """\
You write captions for a generator of pictures and clips. Turn the request below into a full caption.
Keep every object, colour, number, position and quoted word that it gives. Where it is silent, choose concrete and \
plausible details, and add no subject of your own. Describe only what can be seen, in English and the present tense.
Answer with one JSON object and nothing else. Give it the keys of this form, with your own text for each value:
{form}
The request is for {medium}:
{prompt}"""
_ABOUT_THE_INPUT = "The result starts from what is shown here. Describe its subjects and its setting as they are."
_SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}


class Upsampler:
    """Expands short prompts into captions with a language model.

    Defaults come from the model's `omni_defaults.json`, or else are those that suit Cosmos3's reasoner. With an
    autoregressive model, decoding is constrained to the caption's JSON schema if the instruction has `{form}`. An
    answer that is cut off, or is no caption, is an error. The model is shown the image or video that a call starts
    from, so one without a vision tower refuses such calls. To use it anyway, call the upsampler yourself first.

    Args:
        instruction: The user's message. `{prompt}`, `{medium}` and `{form}` in it are filled in.
        plain_text: The model writes prose, so its answer is not checked for being a JSON caption.
        settings: For the `TextPipeline`'s call. If the instruction has `{form}`, `json_schema` is the form's.
            Thinking is off unless `chat_template_kwargs` turns it on.
    """

    def __init__(
        self, llm: TextPipeline, instruction: str | None = None, *, plain_text: bool | None = None, **settings: Any
    ) -> None:
        usual = _SAMPLING | {"max_new_tokens": min(4096, llm.max_positions // 2)}
        own: dict[str, Any] = dict(llm.upsampling or usual)
        own_instruction = own.pop("instruction", INSTRUCTION)
        own_plain_text = own.pop("plain_text", False)
        self.llm = llm
        self.settings = own | llm.defaults | settings
        template_options = self.settings.get("chat_template_kwargs") or {}
        self.settings["chat_template_kwargs"] = {"enable_thinking": False, **template_options}
        self.instruction = own_instruction if instruction is None else instruction
        self.plain_text = own_plain_text if plain_text is None else plain_text
        if "{prompt}" not in self.instruction:
            raise ArgumentError("`instruction` needs {{prompt}} where the user's prompt goes.")

    def __call__(
        self,
        prompts: Sequence[str],
        *,
        seeds: Sequence[int],
        seconds: float | None = None,
        cancel: Event | None = None,
        media: Sequence[Mapping[str, Any]] | None = None,
        cache_salt: str | None = None,
    ) -> list[str]:
        """A caption for each prompt. A JSON caption is left as it is. An answer that is no whole caption is an error.

        Args:
            seconds: The length of a video. None for an image.
            media: For each prompt, what the result starts from, as a message's image or video part.
        """
        if isinstance(prompts, str) or len(seeds) != len(prompts):
            raise ArgumentError("`prompts` should be a list, and `seeds` should have a seed for each.")
        captions = list(prompts)
        short = [n for n, prompt in enumerate(prompts) if json_object(prompt) is None]
        if not short:
            return captions
        if media and not self.llm.has_vision:
            raise ArgumentError(
                "The model of `upsample` has no vision tower, so its caption could contradict the image or video "
                "that the result starts from. Use a model that has one, or write the prompt without `upsample`."
            )

        contents = [self._question(prompts[n], seconds, media[n] if media else None) for n in short]
        settings: dict[str, Any] = {"seed": [seeds[n] for n in short], **self._schema(seconds), **self.settings}
        if cache_salt is not None:
            settings["cache_salt"] = cache_salt
        output = self.llm([[{"role": "user", "content": content}] for content in contents], cancel=cancel, **settings)
        for n, answer, finish_reason in zip(short, output.answers, output.finish_reasons, strict=True):
            caption = self._caption(answer)
            # A JSON caption shows by itself that it is whole, whatever the model went on to write after it.
            if finish_reason == "length" and (self.plain_text or caption is None):
                raise ArgumentError(
                    "`upsample` was cut off before it had a whole caption for prompt {}. Try another seed, or an "
                    "Upsampler with a larger max_new_tokens.",
                    n + 1,
                )
            if caption is None:
                raise ArgumentError(
                    "`upsample` gave no caption for prompt {}: the model answered {}. Try another seed or model, or an "
                    "Upsampler with plain_text=True for a model that writes prose.",
                    n + 1,
                    shown(answer),
                )
            captions[n] = caption
        return captions

    def _schema(self, seconds: float | None) -> dict[str, Any]:
        """Block diffusion writes out of order, so its decoding cannot be constrained."""
        is_autoregressive = self.llm.model.mask_token_id is None
        if self.plain_text or "{form}" not in self.instruction or not is_autoregressive:
            return {}
        return {"json_schema": schema_of(IMAGE_FORM if seconds is None else VIDEO_FORM)}

    def _question(self, prompt: str, seconds: float | None, part: Mapping[str, Any] | None) -> str | list[Any]:
        medium = "a picture" if seconds is None else f"a clip of {seconds:.1f} seconds"
        values = {"prompt": prompt, "medium": medium, "form": json.dumps(IMAGE_FORM if seconds is None else VIDEO_FORM)}
        text = re.sub(r"\{(prompt|medium|form)\}", lambda name: values[name[1]], self.instruction)
        return text if part is None else [part, {"type": "text", "text": f"{_ABOUT_THE_INPUT}\n{text}"}]

    def _caption(self, answer: str) -> str | None:
        """The caption in the model's answer, or None if it has no usable one."""
        if json_object(answer) is None:
            # A model may also close a thought that it never opened, or open one after some words.
            answer = answer.rpartition(thinking.CLOSE)[2].partition(thinking.OPEN)[0]
        answer = answer.strip()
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
