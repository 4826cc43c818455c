"""The start of every call: from the pipeline and the arguments to the three values that a mode renders from."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch

from omni_pipelines.cosmos3.callbacks import CallbackAttributes
from omni_pipelines.cosmos3.components import Components, describe_checkpoint
from omni_pipelines.cosmos3.lora import transformer_for_call
from omni_pipelines.cosmos3.placing import PlacedPipeline
from omni_pipelines.cosmos3.provenance import UNRECORDABLE, AsPublished, model_changes
from omni_pipelines.cosmos3.safety import check_prompts
from omni_pipelines.diffusion.engine import Engine
from omni_pipelines.diffusion.sampling import Noise, Sampling
from omni_pipelines.diffusion.schedulers.schedule import scheduler_for
from omni_pipelines.diffusion.stats import Stats
from omni_pipelines.diffusion.steering import Steering
from omni_pipelines.diffusion.step_caches.choices import Choice, FewerSteps, active_choice
from omni_pipelines.kv.state_adapter import Cosmos3StateAdapter
from omni_pipelines.media.files import file_digest
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.requests import Request
from omni_pipelines.spec.resolve import InputClip, resolve
from omni_pipelines.text.inputs import InputProcessor

R = TypeVar("R", bound=Request)
T = TypeVar("T")


def call_arguments(local_names: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `__call__`, from its `locals()`. This spares each mode a second list of their names."""
    return {name: value for name, value in local_names.items() if name != "self"}


class CallablePipeline(CallbackAttributes, PlacedPipeline):
    """The only code that reads the pipeline during a call. A run just calls the callback and the progress bar."""

    _tokenizer: InputProcessor
    _published: AsPublished

    def __setattr__(self, name: str, value: Any) -> None:
        """Notes a component that is assigned after loading, since a saved file must not pass for the checkpoint's."""
        if "_published" in vars(self) and name in UNRECORDABLE and value is not vars(self).get(name):
            self._published = self._published.replacing({name: value})
        super().__setattr__(name, value)

    @torch.no_grad()
    def _call(
        self,
        render: Callable[[R, Components, Sampling], T],
        request_class: type[R],
        arguments: Mapping[str, Any],
        *,
        input_clip: InputClip | None = None,
        safety_check: bool = True,
    ) -> T:
        """Resolves the arguments and calls `render`. The weights cannot change until that has returned."""
        with self.transformer.weights_lock.using():
            step_cache = active_choice(self.transformer, arguments.get("step_cache"))
            if isinstance(step_cache, FewerSteps) and arguments.get("num_inference_steps") is None:
                arguments = {**arguments, "num_inference_steps": step_cache.num_inference_steps}
            checkpoint = self._checkpoint()
            request = resolve(request_class, arguments, checkpoint, input_clip)
            if request.cancel is not None and self.transformer.ranks is not None:
                raise ValueError("`cancel` does not go with `parallel`, whose processes have to stop together.")
            request.stop_if_cancelled()

            components = self._components_for(request, checkpoint, safety_check)
            sampling = self._sampling_for(request, components, step_cache)
            check_prompts(components.safety_checker, request.prompt)
            if getattr(request, "upsample", None):
                request = self._upsampled(request, components, sampling)
                check_prompts(components.safety_checker, request.prompt)
            output = render(request, components, sampling)
        if not self.transformer.weights_lock.in_use:  # Model offload moves the weights, so the last call does this.
            self.maybe_free_model_hooks()
        return output

    def _checkpoint(self) -> Checkpoint:
        configs = (self.transformer.spec, self.vae.config, self.scheduler, self.config)
        return describe_checkpoint(*configs, self.defaults, self.video_negative_prompt)

    def _components_for(self, request: Request, checkpoint: Checkpoint, safety_check: bool) -> Components:
        device = self._execution_device
        return Components(
            name=self.name_or_path,
            checkpoint=checkpoint,
            device=device,
            tokenizer=self._current_tokenizer(),
            transformer=transformer_for_call(self.transformer, request.lora),
            vae=self.vae,
            sound_tokenizer=self.sound_tokenizer,
            vision=self._vision,
            safety_checker=self.safety_checker if safety_check else None,
            engine=Engine.of(self.transformer),
            cached_text=Cosmos3StateAdapter(
                self.sessions, request.session, self.transformer, device, request.lora, request.cache_salt
            ),
        )

    def _sampling_for(self, request: Request, components: Components, step_cache: Choice | None) -> Sampling:
        steering = Steering(request.guidance_scale)
        stats = Stats(
            approximate_attention=components.transformer.approximate_attention,
            changes=model_changes(self._published, components.transformer, self.vae, self.scheduler),
            input_digests={path: file_digest(path) for path in request.input_files()},
            weights=self._published.weights,
        )
        for name in ("sound_latents", "action_latents"):
            if getattr(request, name, None) is not None:
                stats.note_unrecorded(name)
        return Sampling(
            noise=Noise(request, components.device, components.transformer.ranks),
            new_scheduler=partial(scheduler_for, request, components.checkpoint, self.scheduler),
            step_cache=step_cache,
            steering=steering,
            on_step=self._bind_callback(request.callback_on_step_end, steering),
            progress_bar=self.progress_bar,
            stats=stats,
        )

    def _upsampled(self, request: Any, components: Components, sampling: Sampling) -> Any:
        """Each sample gets a caption by its own seed, so it is the same alone and in any batch."""
        generator = sampling.noise.generator
        generators = request.per_sample(generator if isinstance(generator, list) else [generator])
        seeds = [generator.initial_seed() % 2**63 for generator in generators]
        if request.upsample_seed is not None:
            seeds = [request.upsample_seed] * len(seeds)
        seconds = request.num_frames / request.fps if request.kind == "video" else None
        with sampling.timed("upsample"):
            captions = self._upsamplers.captions(request, components, seeds, seconds)
        return request.model_copy(update={"prompt": captions, "copies": 1})

    def _current_tokenizer(self) -> InputProcessor:
        """A user may have replaced `text_tokenizer`, or added tokens to it."""
        stock = self.text_tokenizer
        current = self._tokenizer.current(stock)
        if "<|vision_start|>" not in current.control_ids or stock.eos_token is None or stock.chat_template is None:
            raise ValueError("`text_tokenizer` needs a chat template, an EOS token and the token <|vision_start|>.")
        self._tokenizer = current
        return current
