"""A checkpoint's `generation_config.json` as default settings. A key that we cannot apply is refused."""

from collections.abc import Mapping
from typing import Any

from omni_models.loading.files import CheckpointError

_SHARED = ("max_new_tokens", "min_new_tokens", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")
_OUR_NAMES = {name: name for name in _SHARED} | {"suppress_tokens": "forbidden_token_ids", "stop_strings": "stop"}
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {  # with the values that change nothing
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "min_length": (0, 1),
    "typical_p": (1,),
    "top_h": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "penalty_alpha": (0,),
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "exponential_decay_length_penalty": (),
    "bad_words_ids": (),
    "force_words_ids": (),
    "sequence_bias": (),
    "begin_suppress_tokens": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "token_healing": (False,),
    "dola_layers": (),
    "watermarking_config": (),
}


def checkpoint_settings(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """With transformers' defaults for the sampling settings that the file omits."""
    given = {name: value for name, value in generation_config.items() if value not in (None, [], {})}
    for name, neutral_values in _NOT_IMPLEMENTED.items():
        if name in given and given[name] not in neutral_values:
            raise CheckpointError(
                f"The checkpoint's generation config sets `{name}` to {given[name]!r}, which is not supported. "
                "To run without it, pass a `generation_config` of your own."
            )
    sampling = {"temperature": given.get("temperature", 1.0), "top_k": 50} if given.get("do_sample") else {}
    return sampling | {ours: given[theirs] for theirs, ours in _OUR_NAMES.items() if theirs in given}
