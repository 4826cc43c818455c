"""`train_lora`: checks everything, loads the model and trains."""

import math
import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_pipelines.spec.extras import require

for _module in ("peft", "matplotlib"):
    require(_module, "train")  # before the other modules of training import them

import torch
from accelerate import Accelerator

from omni_pipelines import Cosmos3ImagePipeline, Estimator
from omni_pipelines.apps.training import migrate
from omni_pipelines.apps.training.adapter import ADAPTER_FILE, targets_of
from omni_pipelines.apps.training.data_set import Sample, read_data_set
from omni_pipelines.apps.training.run_folder import RunFolder, latest_record
from omni_pipelines.apps.training.settings import TrainingSettings, settings_for
from omni_pipelines.apps.training.trainer import Trainer
from omni_pipelines.media.defaults_file import default_dtype
from omni_pipelines.media.files import json_digest
from omni_pipelines.media.weights import named_weights_digest
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import PathLike

_DTYPES = {None: None, "no": torch.float32, "bf16": torch.bfloat16}
_PARTS = ("transformer", "vae")  # whose weights shape the adapter


@dataclass(frozen=True, repr=False)
class TrainingOutput:
    """What `train_lora` returns."""

    path: Path
    """The adapter's file, for `load_lora_weights`."""
    losses: list[float]
    """The loss of every step, including those before the run was resumed."""

    def __repr__(self) -> str:
        return f"TrainingOutput({str(self.path)!r}, {len(self.losses)} steps)"


def train_lora(
    model: PathLike,
    data: PathLike,
    output_dir: PathLike,
    *,
    device: str | torch.device | None = None,
    revision: str | None = None,
    **settings: Any,
) -> TrainingOutput:
    """Train an adapter for the generation tower. The same call again goes on from the latest checkpoint.

    Each file is scaled and cropped to the nearest of five aspect ratios, and one batch may mix them. A caption is
    formatted as a call's prompt would be. Noise levels are logit-normal for images and follow Waver's mode sampling for
    videos, whose first 0, 1 or 2 latent frames stay clean with odds of 7 to 2 to 1. A loss that is not finite stops
    the run, and a checkpoint is written only once its weights have given a finite loss.

    Args:
        model: A Hub id, a folder or "mini".
        data: A folder of images and videos with their captions, or a table that lists them.
        output_dir: The run's folder. One with a `training.json`, `loss.png` or adapter from elsewhere is refused.
        device: A GPU if there is one. Under `accelerate launch`, each process takes its own.
        revision: A branch, tag or commit of a model on the Hub.
        settings: The training settings, such as `max_train_steps`, `rank` or `instance_prompt`. A checkpoint may have
            defaults of its own: `mini` takes 300 steps of 8 examples at a rate of 0.002, and trains its MLPs too.
    """
    if not isinstance(model, str | os.PathLike):
        raise TypeError("`model` should be a Hub id or a folder, such as a loaded pipeline's `name_or_path`.")
    estimator = Estimator.of(model, revision)
    output = Path(output_dir).expanduser()
    chosen = settings_for(estimator.checkpoint, settings)
    _require_trainable(estimator, chosen)
    accelerator = _accelerator(chosen, output, device)
    data = Path(data).expanduser()
    is_from_version_1 = migrate.began_in_version_1(latest_record(output))
    if is_from_version_1:
        samples = migrate.read_data_set(data, output, estimator.checkpoint, chosen)
        accelerator.print(f"Found {len(samples):,} examples by the rules of the release that began this run.")
    else:
        samples = read_data_set(data, output, estimator.checkpoint, chosen, accelerator.print)

    batch = chosen.train_batch_size * chosen.gradient_accumulation_steps * accelerator.num_processes
    steps = chosen.max_train_steps
    if chosen.num_train_epochs is not None:
        steps = math.ceil(chosen.num_train_epochs * len(samples) / batch)
    identity = {
        **_model_identity(model, revision, estimator.checkpoint, chosen),
        "example_rules": 1 if is_from_version_1 else 2,
        "examples": len(samples),
        "data": json_digest([(sample.pixels_key, sample.caption, sample.fps) for sample in samples]),
        "samples_per_step": batch,
        **chosen.that_shape_the_weights(),
    }
    folder = RunFolder(output, identity)

    with ExitStack() as stack:
        if accelerator.is_main_process:
            stack.enter_context(folder.claimed())
        accelerator.wait_for_everyone()
        losses = _resume(folder, model, samples, steps, is_writer=accelerator.is_main_process)
        accelerator.wait_for_everyone()
        if len(losses) < steps:
            own_device = accelerator.device if device is None or accelerator.num_processes > 1 else device
            pipeline = _load(model, revision, chosen, own_device)
            accelerator.init_trackers("omni-train", {name: str(value) for name, value in identity.items()})
            for tracker in accelerator.trackers:
                stack.callback(tracker.finish)
            Trainer(pipeline, samples, chosen, folder, accelerator).train(steps, losses)
        if accelerator.is_main_process:
            folder.finish(losses)
        accelerator.wait_for_everyone()
    return TrainingOutput(output / ADAPTER_FILE, losses)


def _resume(folder: RunFolder, model: PathLike, samples: list[Sample], steps: int, *, is_writer: bool) -> list[float]:
    """The loss of each step up to the latest checkpoint, which has to be of this very run."""
    record = latest_record(folder.path)
    losses = [] if record is None else record["losses"]
    if record is not None:
        folder.require_same_run(migrate.upgraded(record, folder, Path(model).expanduser(), samples))
    if len(losses) > steps:
        raise ArgumentError(
            "{} has reached step {}, which is past `max_train_steps` {}.", folder.path, len(losses), steps
        )
    if is_writer:
        if record is not None:
            migrate.adopt_files(record, folder, samples)
        folder.save_record(losses)
    return losses


def _require_trainable(estimator: Estimator, settings: TrainingSettings) -> None:
    if estimator.checkpoint.distilled_steps:
        raise ValueError("This loss would undo a checkpoint's distillation. Train on its base model.")
    targets_of(estimator.model, settings)


def _accelerator(settings: TrainingSettings, output: Path, device: str | torch.device | None) -> Accelerator:
    # Unless it is told that they are on CPUs, accelerate takes each of several processes for the only one.
    is_on_cpus = str(device) == "cpu" or not torch.cuda.is_available()
    is_distributed_on_cpus = is_on_cpus and int(os.environ.get("WORLD_SIZE", 1)) > 1
    accelerator = Accelerator(cpu=is_distributed_on_cpus, log_with=settings.report_to, project_dir=output / "logs")
    if settings.report_to and not accelerator.log_with:  # accelerate would go on without it.
        raise ArgumentError("`report_to` names {}, which is not installed.", settings.report_to)
    return accelerator


def _model_identity(
    model: PathLike, revision: str | None, checkpoint: Checkpoint, settings: TrainingSettings
) -> dict[str, Any]:
    """It goes into the adapter's file, so it holds no path."""
    given = Path(model).expanduser()
    dtype = _DTYPES[settings.mixed_precision] or default_dtype(checkpoint.defaults)  # None is that of the files.
    return {
        "model": given.resolve().name if given.is_dir() else str(model),
        "model_files": named_weights_digest(model, _PARTS, revision),
        "revision": revision,
        "dtype": None if dtype is None else str(dtype).removeprefix("torch."),
    }


def _load(
    model: PathLike, revision: str | None, settings: TrainingSettings, device: str | torch.device | None
) -> Cosmos3ImagePipeline:
    pipeline = Cosmos3ImagePipeline.from_pretrained(
        model,
        revision=revision,
        torch_dtype=_DTYPES[settings.mixed_precision],
        device_map=device,
        low_memory=settings.low_memory,
        safety_checker=None,
        sound_tokenizer=None,
    )
    pipeline.set_progress_bar_config(disable=True)
    pipeline.sessions.limit(max_bytes=settings.text_cache_bytes, max_tokens=2**40)
    if settings.gradient_checkpointing:
        pipeline.transformer.enable_gradient_checkpointing()
    return pipeline
