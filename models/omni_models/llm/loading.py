"""A language model from its Hugging Face folder, without running any of the folder's code."""

from pathlib import Path

import torch
from pydantic import ValidationError

from omni_models import checkpoint
from omni_models.llm.models import ARCHITECTURES, CausalLM, Cosmos3Reasoner


def build_empty(folder: Path) -> CausalLM:
    """On the meta device. In a Cosmos3 folder the root config is misleading, and is not read."""
    is_cosmos3 = (folder / "transformer" / "config.json").exists()
    path = folder / "transformer" / "config.json" if is_cosmos3 else folder / "config.json"
    config = checkpoint.read_json(path)
    name = next(iter(config.get("architectures") or ()), None)
    if is_cosmos3 and not str(config.get("_class_name")).startswith("Cosmos3"):
        raise checkpoint.CheckpointError(f"{folder} holds a {config.get('_class_name')}, which writes no text.")
    if not is_cosmos3 and name not in ARCHITECTURES:
        known = ", ".join([*ARCHITECTURES, "Cosmos3"])
        raise checkpoint.CheckpointError(f"{folder} holds a {name}. The supported architectures are {known}.")
    try:
        with torch.device("meta"):
            return (Cosmos3Reasoner if is_cosmos3 else ARCHITECTURES[str(name)])(**config)
    except ValidationError as error:
        causes = "; ".join(f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip() for fault in error.errors())
        raise checkpoint.CheckpointError(f"{path} cannot be used: {causes}") from None


def load_weights(model: CausalLM, folder: Path, dtype: torch.dtype | None) -> CausalLM:
    """In their own dtype unless one is given."""
    if isinstance(model, Cosmos3Reasoner):
        files = checkpoint.WeightFiles(folder := folder / "transformer", strip="model.")
    else:
        files = checkpoint.WeightFiles(folder, "model")
    empty, tied = dict(model.named_parameters()), model.spec.tie_word_embeddings  # a tied head is listed once
    used = {key: x for key, x in files.shapes.items() if not (model.is_unused(key) or (tied and "lm_head" in key))}
    names = {key: model.published_key(key) for key in empty}
    checkpoint.check_weights(folder, used, {names[key]: x.shape for key, x in empty.items()})
    model.to(dtype or files.dtype_of(names["embed_tokens.weight"]))
    stored = files.read_as({names[key]: model.get_parameter(key).dtype for key in empty})
    model.load_state_dict({key: stored[name] for key, name in names.items()}, not tied, assign=True)
    if tied:
        model.lm_head.weight = model.embed_tokens.weight
    return model.eval().requires_grad_(False)
