"""A language model's folder: the model, its tokenizer and its defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from omni_models.checkpoint import CheckpointError, locate, read_json
from omni_models.llm.loading import build_empty, load_weights
from omni_models.llm.models import CausalLM, Cosmos3Reasoner
from omni_pipelines.defaults import read_defaults
from omni_pipelines.media.files import PathLike

_SMALL_FILES = ["config.json", "generation_config.json", "omni_defaults.json", "transformer/config.json"]
_SMALL_FILES += ["tokenizer*.json", "vocab.json", "merges.txt", "*_tokens*.json", "chat_template.*", "text_tokenizer/*"]


def read_text_folder(name: PathLike, dtype: torch.dtype | None, hub_options: Mapping[str, Any]) -> dict[str, Any]:
    """A `TextPipeline`'s constructor arguments. Weights are fetched only once the config is known to be usable."""
    folder = locate(name, _SMALL_FILES, **hub_options)
    model: CausalLM = build_empty(folder)
    is_cosmos3, defaults = isinstance(model, Cosmos3Reasoner), read_defaults(folder)
    tokenizer = read_tokenizer(folder / "text_tokenizer" if is_cosmos3 else folder)
    weights = ["transformer/*.safetensors*"] if is_cosmos3 else ["model*.safetensors*"]
    folder = locate(name, weights, **hub_options)
    generation = folder / "generation_config.json"
    return {
        "model": load_weights(model, folder, dtype or defaults.dtype),
        "tokenizer": tokenizer,
        "generation_config": read_json(generation) if generation.exists() else {},
        "upsampling": defaults.upsampling,
    }


def read_tokenizer(folder: Path) -> PreTrainedTokenizerFast:
    # Without its vocabulary a tokenizer still loads, and then reads every prompt alike.
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        raise CheckpointError(f"{folder / 'tokenizer.json'} is missing.")
    # transformers does not know Fast-dLLM's config. It would warn, or ask about the remote code that it names.
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    has_code = "auto_map" in config or config.get("model_type") == "Fast_dLLM_Qwen"
    try:
        return AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, **{"config": PreTrainedConfig()} if has_code else {}
        )
    except (ValueError, KeyError, StrictDataclassError) as error:
        raise CheckpointError(f"The tokenizer in {folder}, or the config beside it, is damaged: {error}") from error
