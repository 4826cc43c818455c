"""A world at one moment, and the step to the next. A `Rollout` never changes, so any number of worlds can share one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_kernels.transfer import send
from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.inputs import Branch, Layers, Segment, TextCache
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.runtime.thread_state import thread_state
from omni_models.vae.wan import decode_chunk, encode_chunk, encode_video
from omni_models.vae.wan_layers import WanPass
from omni_pipelines.cosmos3.conditioning.prompts import text_branch
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.worlds.actions import Actions, WorldActionSpace
from omni_pipelines.cosmos3.worlds.chunk import Chunk, ChunkInputs, Scene
from omni_pipelines.cosmos3.worlds.plan import WorldPlan
from omni_pipelines.kv.frame_store import FrameStore, History
from omni_pipelines.kv.storage import PageShape
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.prompts import PromptMetadata, format_prompt

Drive = Actions | Sequence[Tensor]  # what leads to a chunk: rows of actions, or frames of the control


@dataclass(frozen=True)
class Rollout:
    scene: Scene
    history: History
    latent_frames: int = 0
    encoder: WanPass | None = None  # of the control
    decoder: WanPass | None = None

    @property
    def num_frames(self) -> int:
        return self.scene.plan.checkpoint.frames_in(self.latent_frames)


class Advanced(NamedTuple):
    rollout: Rollout
    frames: Tensor  # the new ones: [frames, 3, height, width] in -1..1, or latents if the request asks for those


def begin(plan: WorldPlan, contexts: Sequence[CallContext]) -> list[Advanced]:
    """Each sample after its first frame. `contexts` has one for each."""
    request, context = plan.request, contexts[0]
    require_supported(context.transformer)
    if plan.model.takes_actions:
        _require_action_head(plan, context.transformer.spec)
    with context.timed("prepare"):
        rollouts = []
        for own, seed, prompt in zip(contexts, context.noise.seeds, _prompts(plan, context), strict=True):
            assert seed is not None
            history = History(request.window_frames, request.sink_frames)
            rollouts.append(Rollout(_scene(plan, own, seed, prompt), history))

        _, _, height, width = context.latent_shape(1, *plan.size)
        images = [encode_video(context.vae, pixels)[..., :height, :width] for pixels in plan.first_pixels]
        given = request.per_sample([send(image, context.device) for image in images] or [None])
        drive = _first_drive(plan)
        prepared = [_prepare(rollout, drive, image) for rollout, image in zip(rollouts, given, strict=True)]
    return _run_chunks(prepared)


def advance(rollouts: Sequence[Rollout], drives: Sequence[Drive]) -> list[Advanced]:
    """Each rollout a chunk later. They share one engine, and those of one size share its forward passes."""
    return _run_chunks([_prepare(rollout, drive) for rollout, drive in zip(rollouts, drives, strict=True)])


def require_supported(transformer: Cosmos3VFMTransformer) -> None:
    if transformer.is_cache_enabled:
        raise ArgumentError("A world model does not run with a step cache. Call `disable_cache()`.")
    if transformer.ranks is not None:
        raise ArgumentError("A world model does not run with `parallel`.")
    if transformer.attention_backend is not None:
        raise ArgumentError("A world model attends through pages, so it cannot take an `attention_backend`.")


def _require_action_head(plan: WorldPlan, spec: Cosmos3Config) -> None:
    conditioning = plan.model.conditioning
    last_domain = max(embodiment.domain_id for embodiment in conditioning.embodiments.values())
    is_wide_enough = spec.action_gen and conditioning.action_width <= (spec.action_dim or 0)
    if not is_wide_enough or last_domain >= spec.num_embodiment_domains:
        raise ValueError("The checkpoint has no action head for the `embodiments` in its config.")
    if conditioning.action_tokens_per_frame != plan.checkpoint.temporal_stride:
        raise ValueError("The checkpoint's `action_tokens_per_frame` differs from the VAE's frames for each latent.")
    if conditioning.action_tokens_per_frame > 1 and not spec.enable_fps_modulation:
        raise ValueError("Several actions in a latent frame need `enable_fps_modulation` to lie at their own times.")


def _prompts(plan: WorldPlan, context: CallContext) -> list[Branch]:
    """One for each sample. Actions go with the plain prompt, and a control with the wording of transfer."""
    request, conditioning = plan.request, plan.model.conditioning
    metadata = PromptMetadata(
        *plan.size,
        num_frames=plan.stated_frames or 1 + plan.frames_per_step,
        fps=request.model_fps,
        states_duration=plan.stated_frames is not None,
        is_transfer=not plan.model.takes_actions,
        named_controls=tuple(request.controls or ()) if conditioning.emphasize_control_in_prompt else (),
    )
    texts = request.prompt
    if metadata.is_transfer:
        texts = [format_prompt(text, metadata, request.rules) for text in texts]
    batch = text_branch(request, context.tokenizer, texts, metadata.system_prompt, ())
    rows = zip(batch.text_ids, batch.text_mask, strict=True)
    return [Branch(ids[mask][None], mask[mask][None], ()) for ids, mask in rows]


def _scene(plan: WorldPlan, context: CallContext, seed: int, prompt: Branch) -> Scene:
    """Puts the prompt's K/V into pages, in the store that the engine's worlds of this size share."""
    frame = Segment(torch.zeros(1, *context.latent_shape(1, *plan.size), device=context.device))
    branch = replace(prompt, segments=(frame,), cache=TextCache())
    tokens = context.transformer.tokens_per_row(branch) + plan.model.conditioning.action_tokens_per_frame
    with context.cached_text.pinned(), context.engine.paused():
        text = _prefill(context, branch)
        keys, _ = text[0]
        shape = PageShape(len(text), 2, tokens, keys.shape[1], keys.shape[2], keys.dtype)
        place = (shape, keys.device, thread_state(keys.device).stream)
        store = context.engine.frame_stores.get(place) or FrameStore(shape, keys.device)
        context.engine.frame_stores[place] = store
        return Scene(plan, context, seed, prompt, store, store.put(text))


def _prefill(context: CallContext, branch: Branch) -> Layers:
    """It goes through `forward`, without the generation tower's layers, so that an offload's hooks run."""
    context.cached_text.restore_new({0: branch})
    context.transformer([branch], torch.zeros(1, device=context.device), stack=lambda inputs: inputs.hidden_states)
    computed = context.cached_text.capture_new()
    context.stats.text_tokens_computed += computed
    context.stats.text_tokens_reused += branch.text_ids.shape[1] - computed
    assert branch.cache.cached_kv is not None
    return branch.cache.cached_kv.layers


def _first_drive(plan: WorldPlan) -> Drive:
    """No action leads to the first frame. It has rows of zeros, in the domain of the first real row."""
    if plan.control is not None:
        return plan.control.first(1)
    space, rows = WorldActionSpace(plan.checkpoint), plan.checkpoint.temporal_stride
    domains = plan.actions[0].domains if plan.actions else space.domains(plan.request.domain_name, 1)
    return Actions(torch.zeros(rows, space.width), [domains[0]] * rows)


def _prepare(rollout: Rollout, drive: Drive, given: Tensor | None = None) -> tuple[Rollout, ChunkInputs]:
    plan, context = rollout.scene.plan, rollout.scene.context
    if isinstance(drive, Actions):
        return rollout, ChunkInputs(len(drive.rows) // plan.checkpoint.temporal_stride, actions=drive, given=given)
    control, encoder = encode_chunk(context.vae, plan.control_pixels(drive), rollout.encoder)
    return replace(rollout, encoder=encoder), ChunkInputs(1, control=send(control, context.device))


def _run_chunks(prepared: Sequence[tuple[Rollout, ChunkInputs]]) -> list[Advanced]:
    rollouts = [rollout for rollout, _ in prepared]
    context = rollouts[0].scene.context
    engine = context.engine
    with context.timed("denoise"):
        with engine.paused():
            chunks = [Chunk(one.scene, one.history, one.latent_frames, inputs) for one, inputs in prepared]
        engine.denoise(*(chunk.control_pass() for chunk in chunks if chunk.inputs.control is not None))
        states = {chunk: chunk.denoising() for chunk in chunks if chunk.inputs.given is None}
        engine.denoise(*states.values())
        results: list[Any] = [
            states[chunk].target.latents if chunk in states else chunk.inputs.given for chunk in chunks
        ]
        engine.denoise(*(chunk.clean_pass(latents) for chunk, latents in zip(chunks, results, strict=True)))
    for state in states.values():
        state.require_finite()
    with context.timed("decode"):
        return [_after(*parts) for parts in zip(rollouts, chunks, results, strict=True)]


def _after(rollout: Rollout, chunk: Chunk, latents: Tensor) -> Advanced:
    rollout = replace(rollout, history=chunk.history, latent_frames=rollout.latent_frames + chunk.inputs.frames)
    if rollout.scene.plan.request.output_type == "latent":
        return Advanced(rollout, latents[0])
    pixels, decoder = decode_chunk(rollout.scene.context.vae, latents, rollout.decoder)
    return Advanced(replace(rollout, decoder=decoder), pixels)
