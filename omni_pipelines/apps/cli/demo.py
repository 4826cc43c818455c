"""`omni demo`: serves the Gradio page."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any

import tyro

from omni_pipelines.apps.cli.flags import as_flag
from omni_pipelines.apps.cli.listening import Listening, LogLevel
from omni_pipelines.apps.cli.placement import LOADING_GROUPS, Placement, pick_device
from omni_pipelines.apps.cli.sampling import checked_cache
from omni_pipelines.apps.demo.limits import DemoLimits
from omni_pipelines.apps.pipelines import pipeline_class
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.extras import require

_LIMITS = ("queue_size", "max_pixels", "max_frames", "max_steps", "max_worlds")


@dataclass
class Demo(Listening):
    """Open a web page that generates images and videos, and plays worlds.

    Only this machine can reach it, unless you pass --host or --share. It needs the extra `demo`.
    """

    GROUPS = {
        "Page": "port cache upsampler log_level",
        "Access from other machines": "host share auth no_auth allow_host allow_origin",
        "Limits": " ".join(_LIMITS),
        **LOADING_GROUPS,
    }
    EXAMPLES = ("omni demo", "omni demo -m nvidia/Cosmos3-Nano --share --auth ann:secret")

    port: int | None = None
    """The port to listen on. Default: 7860, or the next free one."""
    auth: Annotated[str | None, tyro.conf.arg(metavar="USER:PASSWORD")] = None
    """Ask visitors to sign in. Set OMNI_AUTH instead to keep the password out of the process list."""
    share: bool = False
    """Also open a public link through Gradio's servers."""
    cache: str = "seacache"
    """The step cache that the page's switch turns on: seacache, or a file from `omni tune-cache`."""
    upsampler: Annotated[str | None, tyro.conf.arg(metavar="MODEL")] = None
    """Expand prompts with this language model, in place of the checkpoint's own."""
    queue_size: int | None = None
    """The most requests that may wait. Default: 16."""
    max_pixels: int | None = None
    """The most pixels in a frame. The default suits the model and the machine."""
    max_frames: int | None = None
    """The most frames in a video. The default suits the model and the machine."""
    max_steps: int | None = None
    """The most denoising steps in a render. The default suits the model and the machine."""
    max_worlds: int | None = None
    """The most visitors who may use the Play tab at once. The default suits the model."""
    log_level: LogLevel = "warning"
    """How much to log. info and debug log each request."""

    def run(self) -> int:
        credentials = self._credentials()
        self.require_auth("--auth", is_given=credentials is not None, share=self.share)
        sites = self.prepare(self.port, self.log_level)
        logging.getLogger("omni_pipelines").setLevel(self.log_level.upper())
        os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
        page = require("omni_pipelines.apps.demo.page", "demo")
        DemoLimits(**self._own_limits())  # This checks them before anything is downloaded.
        if checked_cache(self.cache) is None:
            raise ValueError("--cache none is not needed: the page uses no step cache until a visitor turns it on.")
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
            quiet=True,  # Gradio's advice is for Python programs. It still prints a share link.
            prevent_thread_lock=True,
            **page.LAUNCH_OPTIONS,
        )
        print(f"The demo is at {app.local_url}", flush=True)
        app.block_thread()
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
        given = {name: getattr(self, name) for name in _LIMITS}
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
