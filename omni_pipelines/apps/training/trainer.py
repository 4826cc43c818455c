"""The training loop."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from accelerate import Accelerator
from diffusers.optimization import get_scheduler
from tqdm.auto import tqdm

from omni_pipelines import Cosmos3ImagePipeline
from omni_pipelines.apps.training.adapter import Adapter
from omni_pipelines.apps.training.data_set import LatentsCache, Sample
from omni_pipelines.apps.training.draws import draw_for, sample_at
from omni_pipelines.apps.training.objective import Item, Objective
from omni_pipelines.apps.training.reports import validation_grid, write_loss_plot
from omni_pipelines.apps.training.run_folder import LOSS_PLOT, RunFolder
from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.media.write_image import write_image
from omni_pipelines.spec.errors import Message


class Trainer:
    """Every process holds the same adapter and takes the same update. Only the first writes files."""

    def __init__(
        self,
        pipeline: Cosmos3ImagePipeline,
        samples: Sequence[Sample],
        settings: TrainingSettings,
        folder: RunFolder,
        accelerator: Accelerator,
    ) -> None:
        self.pipeline = pipeline
        self.samples = samples
        self.settings = settings
        self.folder = folder
        self.accelerator = accelerator
        self.adapter = Adapter(pipeline.transformer, settings)
        self.weights = list(self.adapter.weights.values())
        self.objective = Objective(pipeline)
        self.latents = LatentsCache(pipeline, folder.latents)
        self.optimizer = torch.optim.AdamW(
            self.weights,
            settings.learning_rate,
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_epsilon,
            weight_decay=settings.adam_weight_decay,
        )

    def train(self, total_steps: int, losses: list[float]) -> None:
        """Goes on from the latest checkpoint, whose `losses` it adds to."""
        settings = self.settings
        first_step = len(losses)
        schedule = get_scheduler(settings.lr_scheduler, self.optimizer, None, settings.lr_warmup_steps, 2 * total_steps)
        (rate_share,) = schedule.lr_lambdas
        if first_step:
            self.folder.restore(self.adapter, self.optimizer)

        is_quiet = not self.accelerator.is_main_process
        title = f"Training on {len(self.samples):,} examples"
        with tqdm(total=total_steps, initial=first_step, desc=title, unit="step", disable=is_quiet) as progress:
            for step in range(first_step, total_steps + 1):
                # Weights are saved only once they have given a finite loss, so the last ones get a forward pass too.
                loss = self._loss_and_gradients(step)
                if step > first_step or step == 0:
                    self._report(losses, is_last=step == total_steps)
                if step == total_steps:
                    break
                rate = self.optimizer.param_groups[0]["lr"] = settings.learning_rate * rate_share(step)
                self.optimizer.step()
                losses.append(loss)
                self.accelerator.log({"loss": loss, "lr": rate}, step=step + 1)
                progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
                progress.update()

    def _loss_and_gradients(self, step: int) -> float:
        """The mean over all of the step's samples, in every process. The gradients are clipped."""
        size = self.settings.train_batch_size
        micro_batches = self.settings.gradient_accumulation_steps
        first = (step * self.accelerator.num_processes + self.accelerator.process_index) * micro_batches * size
        self.optimizer.zero_grad()
        total = torch.zeros(1, device=self.pipeline.device)
        for start in range(first, first + micro_batches * size, size):
            loss = self.objective.loss([self._item(number) for number in range(start, start + size)]) / micro_batches
            loss.backward()
            total += loss.detach()
        if self.accelerator.num_processes > 1:
            self._average_over_processes([total, *(weight.grad for weight in self.weights)])

        norm = torch.nn.utils.clip_grad_norm_(self.weights, self.settings.max_grad_norm)
        mean_loss, gradient_norm = torch.cat([total, norm[None]]).tolist()
        if not math.isfinite(mean_loss + gradient_norm):
            kept = self.folder.checkpoints()
            last = f"The last good weights are in {kept[-1]}." if kept else "No checkpoint had been reached."
            fault = f"The loss or its gradient is NaN or infinite after {step} steps."
            raise FloatingPointError(Message("{} {} Try a lower `learning_rate`.", fault, last))
        return mean_loss

    def _item(self, number: int) -> Item:
        sample = sample_at(self.samples, self.settings.seed, number)
        latents = self.latents.latents_of(sample)
        return Item(sample, latents, draw_for(sample, latents.shape, self.settings, number))

    def _average_over_processes(self, tensors: list[Any]) -> None:
        """One all-reduce a step. DistributedDataParallel would refuse the streamed text tower's empty weights."""
        averaged = self.accelerator.reduce(torch.cat([tensor.flatten() for tensor in tensors]), "mean")
        for tensor, part in zip(tensors, averaged.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))

    def _report(self, losses: list[float], *, is_last: bool) -> None:
        settings = self.settings
        step = len(losses)
        if not self.accelerator.is_main_process:
            return
        if step and (is_last or step % settings.checkpointing_steps == 0):
            self.folder.save_checkpoint(self.adapter, self.optimizer, losses, settings.checkpoints_total_limit)
            with self.folder.writing(LOSS_PLOT) as partial:
                write_loss_plot(partial, losses)
        is_due = is_last or step % (settings.validation_steps or settings.checkpointing_steps) == 0
        if is_due and settings.num_validation_images:
            grid = validation_grid(self.pipeline, settings, self.samples[0])
            with self.folder.writing(f"validation/step-{step:06}.png") as partial:
                write_image(grid, partial, None)
