"""`omni demo`: serves the Gradio page."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from omni_pipelines.apps.cli.listening import Listening, LogLevel
from omni_pipelines.apps.cli.placement import Placement, pick_device
from omni_pipelines.apps.cli.setting_flags import as_flag
from omni_pipelines.apps.demo.limits import DemoLimits
from omni_pipelines.apps.pipelines import pipeline_class
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.extras import require


@dataclass
class Demo(Listening):
    """Serve a page for images, videos and worlds. Only this machine can reach it, unless you ask for more."""

    port: int | None = None
    """7860, or the next free one."""
    auth: str | None = None
    """USER:PASSWORD to sign in with. The variable OMNI_AUTH keeps it out of the list of processes."""
    share: bool = False
    """Also open a public link through Gradio's servers."""
    cache: str = "seacache"
    """What the page's step-cache switch turns on: seacache, or a file from `omni tune-cache`."""
    upsampler: str | None = None
    """A language model to expand prompts, in place of the model's own reasoner."""
    queue_size: int | None = None
    """Requests that may wait; 16 if left out."""
    max_pixels: int | None = None
    """In a frame. This and the next two default to what suits the model and the machine."""
    max_frames: int | None = None
    max_steps: int | None = None
    max_worlds: int | None = None
    """Visitors who may use the Play tab at once."""
    log_level: LogLevel = "warning"
    """From info on, each request is logged."""

    def run(self) -> int:
        credentials = self._credentials()
        self.require_auth("--auth", is_given=credentials is not None, share=self.share)
        sites = self.prepare(self.port, self.log_level)
        logging.getLogger("omni_pipelines").setLevel(self.log_level.upper())
        os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
        page = require("omni_pipelines.apps.demo.page", "demo")
        DemoLimits(**self._own_limits())  # This checks them before anything is downloaded.
        model = self.model_name()
        self.require_guardrail(model, share=self.share)

        pipeline, limits = self._load(model)
        app = page.build_demo(
            pipeline,
            world=self._load_mini_world() if model == "mini" else None,
            limits=limits,
            step_cache=self.cache,
            upsample=self.upsampler or True,
            allow_hosts=sites.hosts,
            allow_origins=sites.origins,
            no_auth=self.no_auth,
        )
        app.launch(
            server_name=self.host,
            server_port=self.port,
            share=self.share,
            auth=credentials,
            app_kwargs={"lifespan": self._with_request_log},
            **page.LAUNCH_OPTIONS,
        )
        return 0

    def _credentials(self) -> tuple[str, str] | None:
        auth = os.environ.get("OMNI_AUTH") if self.auth is None else self.auth
        if auth is None:
            return None
        user, _, password = auth.partition(":")
        if not (user and password):
            raise ValueError("--auth should be USER:PASSWORD.")
        return user, password

    def _own_limits(self) -> dict[str, int]:
        names = ("queue_size", "max_pixels", "max_frames", "max_steps", "max_worlds")
        given = {name: getattr(self, name) for name in names}
        return {name: value for name, value in given.items() if value is not None}

    def _load(self, model: str) -> tuple[Any, DemoLimits]:
        """The pipeline, loaded so that the largest render within the limits fits in memory, and those limits."""
        import torch

        from omni_pipelines import Cosmos3Pipeline, Estimator

        checkpoint = Estimator.of(model, self.revision).checkpoint
        device = torch.device(pick_device(self.device))
        limits = replace(DemoLimits.for_checkpoint(checkpoint, device.type), **self._own_limits())
        if checkpoint.world is not None:
            self._require_playable(checkpoint)
        elif self.max_worlds is not None and model != "mini":
            raise ValueError("--max-worlds goes with the Play tab, which needs a world model or mini.")
        try:
            options = self.fitted_options(model, limits.largest_calls(checkpoint))
        except MemoryError as error:
            count = f"--max-worlds {limits.max_worlds}" if checkpoint.world else f"--max-frames {limits.max_frames}"
            largest = f"--max-pixels {limits.max_pixels} and {count}"
            raise MemoryError(f"{error} That is for {largest}, which you can lower.") from None
        return Cosmos3Pipeline.from_pretrained(model, **options), limits

    def _require_playable(self, checkpoint: Checkpoint) -> None:
        from omni_pipelines.apps.demo.games import steers_camera

        steers_camera(checkpoint)  # It refuses a model that arrows cannot steer, before its weights are downloaded.
        for name in ("cache", "upsampler", "queue_size", "max_frames", "max_steps"):
            if getattr(self, name) != getattr(Demo, name):
                raise ValueError(f"{as_flag(name)} does not go with a world model.")

    def _load_mini_world(self) -> Any:
        placement = Placement(device=self.device, dtype=self.dtype)
        return pipeline_class("world").from_pretrained("mini-world", **placement.load_options())

    @asynccontextmanager
    async def _with_request_log(self, _: Any) -> AsyncIterator[None]:
        """Gradio sets uvicorn's level as it starts the server, so ours is set afterwards, in the app's lifespan."""
        for name in ("uvicorn.error", "uvicorn.access"):
            logging.getLogger(name).setLevel(self.log_level.upper())
        yield
