"""Turns prompts into the branches that the transformer reads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch.nn.utils.rnn import pad_sequence

from omni_models.cosmos3.inputs import Branch, Segment
from omni_pipelines.cosmos3.safety import SafetyChecker, check_negative_prompts
from omni_pipelines.diffusion.guidance import GuidanceBranch
from omni_pipelines.spec.prompts import PromptMetadata, format_negative, format_prompt
from omni_pipelines.spec.requests import Request, Sized
from omni_pipelines.text.inputs import InputProcessor


def prompt_branches(
    request: Sized, tokenizer: InputProcessor, metadata: PromptMetadata, segments: Sequence[Segment]
) -> tuple[Branch, Branch]:
    """The prompts' branch and the negative prompts' branch, worded as the recipe says."""
    negative_metadata = metadata
    if not request.add_negative_template:
        negative_metadata = replace(metadata, states_resolution=False, states_duration=False)
    prompts = [format_prompt(text, metadata, request.rules) for text in request.prompt]
    negatives = [format_negative(text, negative_metadata, request.rules) for text in request.negative_prompt]
    positive = text_branch(request, tokenizer, prompts, metadata.system_prompt, segments)
    negative = text_branch(request, tokenizer, negatives, metadata.system_prompt, segments)
    return positive, negative


def text_guidance(request: Request, checker: SafetyChecker | None, negative: Branch) -> GuidanceBranch:
    """Steers away from the negative prompts. The engine asks for their safety check once the scale is below 1."""
    check_once = cache(lambda: check_negative_prompts(checker, request.negative_prompt))
    return GuidanceBranch(negative, request.guidance_interval, require_safe=check_once)


def text_branch(
    request: Request, tokenizer: InputProcessor, texts: list[str], system_prompt: str, segments: Sequence[Segment]
) -> Branch:
    """Tokenizes one text, or one for each prompt. The ids stay on the host, where the prefix cache reads them."""
    system = [{"role": "system", "content": system_prompt}] if request.use_system_prompt else []
    closing = [tokenizer.tokenizer.eos_token_id, tokenizer.control_ids["<|vision_start|>"]]
    salted = tokenizer.salted(request.cache_salt)
    encoded = {text: salted.encode_chat([*system, {"role": "user", "content": text}]) for text in set(texts)}
    rows = [torch.tensor(encoded[text] + closing) for text in request.per_sample(texts)]
    padded = pad_sequence(rows, batch_first=True, padding_value=-1)
    return Branch(padded.clamp(min=0), padded >= 0, tuple(segments))
