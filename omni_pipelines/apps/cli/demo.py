"""`omni demo`: serves the Gradio page."""

import os
from dataclasses import dataclass, replace

import omni_pipelines
from omni_pipelines.apps.cli.listening import is_loopback, require_port, warn_of_open_access
from omni_pipelines.apps.cli.placement import Loading
from omni_pipelines.spec.extras import require


@dataclass
class Demo(Loading):
    """Serve a page for making images and clips. Only this machine can reach it, unless you ask for more."""

    host: str = "127.0.0.1"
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

    def run(self) -> int:
        auth = os.environ.get("OMNI_AUTH") if self.auth is None else self.auth
        user, _, password = (auth or "").partition(":")
        if auth is not None and not (user and password):
            raise ValueError("--auth should be USER:PASSWORD.")
        require_port(self.port)
        if auth is None and (self.share or not is_loopback(self.host)):
            warn_of_open_access("the page", "--auth")
        os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
        page = require("omni_pipelines.apps.demo.page", "demo")
        given = {name: getattr(self, name) for name in ("queue_size", "max_pixels", "max_frames", "max_steps")}
        own_limits = {name: value for name, value in given.items() if value is not None}
        omni_pipelines.DemoLimits(**own_limits)  # This checks them before the model loads.
        model = self.model_name()
        options = self.fitted_options(model, [("image", {}), ("video", {})])
        pipeline = omni_pipelines.Cosmos3ImagePipeline.from_pretrained(model, **options)
        limits = replace(omni_pipelines.DemoLimits.suited_to(pipeline), **own_limits)
        app = page.build_demo(pipeline, limits=limits, step_cache=self.cache, upsample=self.upsampler or True)
        app.launch(
            server_name=self.host,
            server_port=self.port,
            share=self.share,
            auth=(user, password) if auth else None,
            max_file_size="30mb",
            **page.LAUNCH_OPTIONS,
        )
        return 0
