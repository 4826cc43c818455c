"""A language model's folder: the model, its tokenizer and its defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from omni_models.cosmos3.config import Cosmos3Config
from omni_models.llm.causal import CausalLM
from omni_models.llm.models import ARCHITECTURES, Cosmos3Reasoner
from omni_models.loading.files import CheckpointError, checking, locate, read_json, read_optional_json
from omni_models.vision.source import COSMOS3_FOLDER, VisionSource
from omni_pipelines.media.defaults_file import default_dtype, read_defaults
from omni_pipelines.spec.files import PathLike

GENERATION_CONFIG = "generation_config.json"
_SMALL_FILES = ["config.json", "transformer/config.json", "text_tokenizer/*"]
_SMALL_FILES += ["tokenizer*.json", "vocab.json", "merges.txt", "*_tokens*.json", "chat_template.*"]
_OPTIONAL_FILES = [GENERATION_CONFIG, "omni_defaults.json", "processor_config.json", "adapter_config.json"]
_OPTIONAL_FILES += ["modules.json", "1_Pooling/config.json", "config_sentence_transformers.json"]  # about an embedding


def read_text_folder(
    name: PathLike, dtype: torch.dtype | None, hub_options: Mapping[str, Any], quantize: str | None = None
) -> dict[str, Any]:
    """A `TextPipeline`'s constructor arguments. Weights are fetched only once the config is known to be usable."""
    folder = locate(name, _SMALL_FILES, _OPTIONAL_FILES, **hub_options)
    model = build_empty(folder)
    model.require_quantizable(quantize)
    is_cosmos3 = isinstance(model, Cosmos3Reasoner)
    defaults = read_defaults(folder)
    tokenizer = read_tokenizer(folder / "text_tokenizer" if is_cosmos3 else folder)
    weights = ["transformer/*.safetensors*"] if is_cosmos3 else ["model*.safetensors*"]
    folder = locate(name, weights, **hub_options)
    generation_path = folder / GENERATION_CONFIG  # As in transformers, without this file `config.json` has its keys.
    return {
        "model": model.load_weights(folder, dtype or default_dtype(defaults), quantize),
        "tokenizer": tokenizer,
        "generation_config": read_json(generation_path) if generation_path.exists() else model.config,
        "upsampling": defaults.upsampling,
        "vision": VisionSource(name, hub_options, COSMOS3_FOLDER if is_cosmos3 else ""),
    }


def build_empty(folder: Path) -> CausalLM:
    """The model on the meta device. None of the folder's own code is run."""
    cosmos3_path = folder / "transformer/config.json"  # In a Cosmos3 folder the root config is misleading.
    is_cosmos3 = cosmos3_path.exists()
    path = cosmos3_path if is_cosmos3 else folder / "config.json"
    build = _build_reasoner if is_cosmos3 else _build_language_model
    with checking(path), torch.device("meta"):
        return build(folder, read_json(path))


def _build_reasoner(folder: Path, config: dict[str, Any]) -> CausalLM:
    if not str(config.get("_class_name")).startswith("Cosmos3"):
        raise CheckpointError(f"{folder} holds a {config.get('_class_name')}, which writes no text.")
    fields = Cosmos3Config(**config).model_dump()
    if "max_position_embeddings" in config:
        fields["max_position_embeddings"] = config["max_position_embeddings"]
    return Cosmos3Reasoner(**fields)


def _build_language_model(folder: Path, config: dict[str, Any]) -> CausalLM:
    name = next(iter(config.get("architectures") or ()), None)
    if str(name).startswith("Qwen4"):
        raise CheckpointError(f"{folder} holds a {name}. Qwen4 and Qwen4Exp are not supported, only Qwen2 to Qwen3.6.")
    if name not in ARCHITECTURES:
        known = ", ".join([*ARCHITECTURES, "Cosmos3"])
        raise CheckpointError(f"{folder} holds a {name}. The supported architectures are {known}.")
    if (folder / "adapter_config.json").exists():  # transformers would load it on top of the weights.
        raise CheckpointError(f"{folder} has an adapter_config.json. Merge the adapter first, with PEFT.")
    pooling = _pooling_of(folder)
    if name == "Qwen3ForCausalLM" and pooling is not None:  # Qwen3-Embedding does not name its own class.
        name = "Qwen3ForTextEmbedding"
    return ARCHITECTURES[str(name)](**config | {"pooling": pooling})


def _pooling_of(folder: Path) -> str | None:
    """How a sentence-transformers folder makes its embedding, such as "lasttoken". None for any other folder."""
    path = folder / "1_Pooling/config.json"
    if not path.exists():
        return None
    config = read_json(path)
    modes = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    steps = modes or [str(config.get("pooling_mode"))]
    if (folder / "modules.json").exists() and b"Dense" in (folder / "modules.json").read_bytes():
        steps.append("a dense layer")
    if read_optional_json(folder / "config_sentence_transformers.json").get("default_prompt_name"):
        steps.append("a default prompt")
    return " and ".join(steps)


def read_tokenizer(folder: Path) -> PreTrainedTokenizerFast:
    # A tokenizer loads even without its vocabulary file, and then gives every prompt the same ids.
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        raise CheckpointError(f"{folder / 'tokenizer.json'} is missing.")
    # transformers does not know Fast-dLLM's config. It would warn, or ask about the remote code that it names.
    config = read_optional_json(folder / "config.json")
    has_code = "auto_map" in config or config.get("model_type") == "Fast_dLLM_Qwen"
    options = {"config": PreTrainedConfig()} if has_code else {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    except (ValueError, KeyError, StrictDataclassError) as error:
        raise CheckpointError(f"The tokenizer in {folder}, or the config beside it, is damaged: {error}") from error
    for name in ("chat_template.json", "processor_config.json"):  # a processor's own files
        if tokenizer.chat_template is None:
            tokenizer.chat_template = read_optional_json(folder / name).get("chat_template")
    return tokenizer
