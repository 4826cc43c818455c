"""The fields of OpenAI's API, vLLM, vLLM-Omni and SGLang that are not ours, and what each means for a request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from omni_pipelines.dialects import framework
from omni_pipelines.dialects.columns import COLUMNS
from omni_pipelines.spec.modes import MODES, SETTINGS, parameters_of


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


def _each(names: str, value: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


def _set(names: str) -> frozenset[str]:
    return frozenset(names.split())


_LEFT_OUT, _OFF, _ON = (), (False,), (True,)  # As a number, 0 is off and 1 is on.

STRICT = Dialect(ignores_unknown=False)
"""For an object of options, where every key is meant to change something."""

QUERY = Dialect(harmless=_set("api-version"))  # Azure's clients add it to every URL.

_EVERY_ROUTE = QUERY | Dialect(
    aliases=_each("use_guardrails enable_guardrails enable_safety_check enable_safety_checker", "guardrails"),
    fixed=_each("lora_name lora_path lora_scale lora_request adapter adapter_name", _LEFT_OUT)
    | _each("diffusers_kwargs vllm_xargs custom_params sampling_params sampling_params_list", _LEFT_OUT)
    | _each("safety_checker watermark watermarking", _OFF),
    harmless=_set("user safety_identifier metadata store service_tier priority request_id rid session_id"),
)

_NOT_FOR_CLIENTS = {*COLUMNS, *(name for mode in MODES for name in parameters_of(mode))} - {"name", "extra"}
MEDIA = _EVERY_ROUTE | Dialect(
    aliases={setting.short_name: name for name, setting in SETTINGS.items() if setting.short_name}
    | framework.ALIASES
    | _each("n num_outputs_per_prompt num_images_per_prompt num_videos_per_prompt", "count")
    | _each("url images image_url", "image")
    | _each("image_reference video_reference input_references reference_url video_url video_path", "input_reference")
    | _each("generate_sound sound_gen", "enable_sound")
    | _each("frame_rate action_fps", "fps")
    | {
        "duration": "seconds",
        "audio_reference": "audio",
        "audio_duration": "sound_duration",
        "enhance_prompt": "upsample",
        "use_resolution_template": "add_resolution_template",
        "use_duration_template": "add_duration_template",
        "condition_frame_indexes": "condition_frame_indexes_vision",
        "action": "actions",
        "action_view_point": "view_point",
        "action_stats_path": "action_statistics",
    },
    fixed=dict.fromkeys(_NOT_FOR_CLIENTS, _LEFT_OUT)  # Those that a route takes never come to this table.
    | _each("scheduler sampler sampler_name guider timesteps guidance_rescale eta cache quantize", _LEFT_OUT)
    # OpenAI
    | _each("style complexity markup svg previous_request_id encrypted_edit_state", _LEFT_OUT)
    | _each("frame_count frame_duration_ms input_fidelity", _LEFT_OUT)
    | _each("stream partial_images", _OFF)
    | {"background": ("auto", "opaque"), "quality": ("auto", "standard", "default")}
    # vLLM-Omni
    | _each("system_prompt sys_type bot_task layers short_edge guidance_scale_2 boundary_ratio", _LEFT_OUT)
    | _each("reference_image source_video source_audio video_noise_mask audio_noise_mask", _LEFT_OUT)
    | _each("action_space action_video observation robot_obs history_length use_state", _LEFT_OUT)
    | _each("image_height image_width conditioning_fps format_prompt_as_json deterministic_seed", _LEFT_OUT)
    | _each("start_time_seconds enable_frame_interpolation show_control_condition show_input", _OFF)
    | {"share_vision_temporal_positions": _ON, "max_sequence_length": (4096,)}
    # SGLang
    | _each("task_type reference_image_files vae_decoder cache_dit_params x264_preset output_path", _LEFT_OUT)
    | _each("progressive_mode progressive_levels progressive_delta perf_dump_path", _LEFT_OUT)
    | _each("enable_teacache enable_cache_dit enable_upscaling", _OFF)
    | {"output_quality": ("default",)},
    harmless=_set("moderation true_cfg_scale generator_device vae_use_slicing vae_use_tiling allow_dynamic_batching")
    | _set("return_stage_metrics profile profile_all_stages num_profiled_timesteps")
    # These only tune what `enable_frame_interpolation` and `enable_upscaling` would turn on.
    | _set("frame_interpolation_exp frame_interpolation_scale frame_interpolation_model_path")
    | _set("upscaling_scale upscaling_model_path"),
)
FILE = STRICT | Dialect(aliases=_each("image_url video_url audio_url", "url"))
LORA = Dialect(
    aliases={"lora_name": "name", "lora_scale": "scale"} | _each("lora_path local_path", "path"),
    harmless=_set("int_id lora_int_id"),
    ignores_unknown=False,
)

_TEXT = _EVERY_ROUTE | Dialect(
    aliases={"extra_key": "cache_salt"},
    fixed=_each("messages prompt input input_ids prompt_embeds lora chat_template documents task", _LEFT_OUT)
    | _each("truncate_prompt_tokens mm_processor_kwargs media_io_kwargs images_config video_config", _LEFT_OUT)
    | _each("guardrails moderation", _OFF)  # No text is checked.
    | {"add_special_tokens": _ON},
    harmless=_set("truncation_side custom_labels prompt_cache_key prompt_cache_options prompt_cache_retention"),
)
COMPLETION = _TEXT | Dialect(
    aliases=_each("max_new_tokens max_completion_tokens max_output_tokens", "max_tokens")
    | {"min_tokens": "min_new_tokens", "guided_json": "json_schema", "stop_sequences": "stop", "random_seed": "seed"},
    # OpenAI
    fixed=_each("functions logit_bias suffix audio web_search_options instructions top_logprobs", _LEFT_OUT)
    | {"function_call": ("none", "auto"), "modalities": (["text"],), "verbosity": ("medium",)}
    # vLLM
    | _each("structured_outputs structural_tag guided_regex guided_choice guided_grammar", _LEFT_OUT)
    | _each("bad_words allowed_token_ids logits_processors logprob_token_ids prompt_logprobs", _LEFT_OUT)
    | _each("thinking_token_budget repetition_detection kv_transfer_params", _LEFT_OUT)
    | _each("chat_template_kwargs reasoning_effort enable_thinking", _LEFT_OUT)
    | _each("use_beam_search include_stop_str_in_output echo continue_final_message", _OFF)
    | _each("return_token_ids return_tokens_as_token_ids return_prompt_text", _OFF)
    | _each("skip_special_tokens spaces_between_special_tokens length_penalty include_reasoning", _ON)
    # SGLang
    | _each("regex ebnf stop_regex custom_logit_processor session_params thinking reasoning", _LEFT_OUT)
    | _each("max_dynamic_patch min_dynamic_patch", _LEFT_OUT)
    | _each("no_stop_trim use_audio_in_video return_hidden_states return_prompt_token_ids return_meta_info", _OFF)
    | _each("separate_reasoning stream_reasoning", _ON)
    # transformers, llama.cpp and Ollama
    | _each("do_sample max_length n_predict num_predict repeat_penalty grammar format system", _LEFT_OUT)
    | _each("thinking_budget think", _LEFT_OUT)
    | _each("mirostat top_a", _OFF)
    | _each("num_beams num_return_sequences typical_p", _ON),
    harmless=_set("parallel_tool_calls prediction guided_decoding_backend"),
)
CHAT = COMPLETION | Dialect(fixed={"add_special_tokens": _OFF, "images": _LEFT_OUT})
EMBEDDING = _TEXT | Dialect(
    aliases=_each("output_dimension output_dimensionality", "dimensions"),
    fixed=_each("input_type instruction instructions prompt_name embed_overrides pooling", _LEFT_OUT)
    | _each("normalize use_activation", _ON)
    | {"truncate": (False, "NONE"), "embed_dtype": ("float32",), "endianness": ("native", "little")},
)

STREAM_OPTIONS = STRICT | Dialect(fixed={"continuous_usage_stats": _OFF}, harmless=_set("include_obfuscation"))
JSON_SCHEMA = STRICT | Dialect(harmless=_set("name description strict"))
MESSAGE = Dialect(
    aliases={"reasoning": "reasoning_content"},
    fixed=_each("tool_calls function_call tools audio refusal images", _LEFT_OUT) | _each("prefix partial", _OFF),
    harmless=_set("tool_call_id annotations parsed cache_control"),
)
TEXT_PART = Dialect(harmless=_set("cache_control prompt_cache_breakpoint annotations"))
MEDIA_PART = STRICT | TEXT_PART | Dialect(harmless=_set("type uuid content_hash modalities"))
