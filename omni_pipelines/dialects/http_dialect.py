"""How a route treats the fields that it does not use. Here are the tables that all routes share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Dialect:
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Our name for each."""
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """They would change the result, and we cannot honour them. Each has the values that say what we do anyway."""
    harmless: frozenset[str] = frozenset()
    """They do not change the result."""
    ignores_unknown: bool = True

    def __or__(self, other: "Dialect") -> "Dialect":
        return Dialect(
            aliases={**self.aliases, **other.aliases},
            fixed={**self.fixed, **other.fixed},
            harmless=self.harmless | other.harmless,
            ignores_unknown=self.ignores_unknown and other.ignores_unknown,
        )


def each(names: str, value: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


def names_in(names: str) -> frozenset[str]:
    return frozenset(names.split())


LEFT_OUT, OFF, ON = (), (False,), (True,)  # As a number, 0 is off and 1 is on.

STRICT = Dialect(ignores_unknown=False)
"""For an object of options, where every key is meant to change something."""

QUERY = Dialect(harmless=names_in("api-version"))  # Azure's clients add it to every URL.

EVERY_ROUTE = QUERY | Dialect(
    aliases=each("use_guardrails enable_guardrails enable_safety_check enable_safety_checker", "guardrails"),
    fixed=each("lora_name lora_path lora_scale lora_request adapter adapter_name", LEFT_OUT)
    | each("diffusers_kwargs vllm_xargs custom_params sampling_params sampling_params_list", LEFT_OUT)
    | each("safety_checker watermark watermarking", OFF),
    harmless=names_in("user safety_identifier metadata store service_tier priority request_id rid session_id"),
)

FILE = STRICT | Dialect(aliases=each("image_url video_url audio_url", "url"))
