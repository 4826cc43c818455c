"""What the commands that open a port have in common."""

import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated, Literal

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.placement import LoadingFlags
from omni_pipelines.apps.sites import Sites, is_loopback

LogLevel = Literal["debug", "info", "warning", "error", "critical"]


@dataclass(kw_only=True)
class Listening(LoadingFlags):
    host: Annotated[str, tyro.conf.arg(metavar="ADDRESS")] = "127.0.0.1"
    """The address to listen on, such as 0.0.0.0 to let other machines connect."""
    no_auth: tyro.conf.FlagCreatePairsOff[bool] = False
    """Let other machines connect without a key or password, because your own gateway authenticates them."""
    allow_host: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """Accept requests that a reverse proxy passes on under this name, such as cosmos.example.com."""
    allow_origin: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """Let the pages of this site send requests (CORS), such as http://localhost:3000."""

    def prepare(self, port: int | None, log_level: LogLevel) -> Sites:
        """Checks the port and the sites, and silences warnings if the log is to hold only errors."""
        if port is not None and not 0 < port < 2**16:
            raise ValueError(f"--port should be from 1 to 65535 (got {port}).")
        if log_level in ("error", "critical"):
            warnings.simplefilter("ignore")
        is_name = self.host and ":" not in self.host
        own_names = [self.host] if is_name else []
        return Sites([*own_names, *self.allow_host], self.allow_origin)

    def require_auth(self, flag: str, *, is_given: bool, share: bool = False) -> None:
        """Refuses to open up to other machines without `flag`, which sets the key or the password."""
        if is_given and self.no_auth:
            raise ValueError(f"--no-auth cannot go with {flag} or its environment variable.")
        if is_given or self.no_auth:
            return
        if share or not is_loopback(self.host):
            opener = "--share" if share else f"--host {self.host}"
            raise ValueError(
                f"With {opener}, anyone who can reach this machine could use the model. "
                f"Pass {flag}, or --no-auth if your own gateway checks who gets in."
            )

    def require_guardrail(self, model: str, *, share: bool = False) -> None:
        """Refuses to offer others a Cosmos3 checkpoint without the guardrail that it asks for. It reads no weights."""
        is_for_others = share or self.no_auth or self.allow_host or not is_loopback(self.host)
        if not is_for_others or not self.safety_checker:
            return
        index = omni_pipelines.read_model_index(model, self.revision) or {}
        asks_for_it = index.get("enable_safety_checker", True)
        if asks_for_it and find_spec("cosmos_guardrail") is None:
            raise ValueError(
                f"{model} asks for NVIDIA's guardrail, which is not installed, so nothing that others make would be "
                "checked. Run `pip install cosmos_guardrail`, or pass --no-safety-checker."
            )
