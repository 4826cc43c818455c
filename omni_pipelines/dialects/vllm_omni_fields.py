"""The image and video fields of OpenAI's API, vLLM-Omni and SGLang, and what each means for a request."""

from omni_pipelines.dialects import framework
from omni_pipelines.dialects.columns import COLUMNS
from omni_pipelines.dialects.http_dialect import EVERY_ROUTE, LEFT_OUT, OFF, ON, Dialect, each, names_in
from omni_pipelines.spec.modes import MODES, SETTINGS, SHORT_NAMES, accepted_aliases, parameters_of
from omni_pipelines.spec.video_requests import CONTROLS

FIELDS = {
    *SETTINGS,
    *("model", "count", "size", "guardrails", "step_cache", "cache_salt", "negative_metadata_mode"),
    *("output_format", "output_compression", "response_format"),
    *("input_reference", "seconds", "sound_duration", "domain_id"),
    *(*CONTROLS, "control_reference", "control_type", "control_path", "control_hint"),
}
_NOT_FOR_CLIENTS = {*COLUMNS, *(name for mode in MODES for name in parameters_of(mode))} - {"name", "extra"}
MEDIA = EVERY_ROUTE | Dialect(
    aliases=SHORT_NAMES
    | framework.ALIASES
    | accepted_aliases("generate_sound sound_gen frame_rate audio_reference enhance_prompt condition_frame_indexes")
    | accepted_aliases("url images image_url use_resolution_template use_duration_template")
    | accepted_aliases("action action_fps action_view_point action_stats_path")
    | each("n num_outputs_per_prompt num_images_per_prompt num_videos_per_prompt", "count")
    | each("image_reference video_reference input_references reference_url video_url video_path", "input_reference")
    | {"duration": "seconds", "audio_duration": "sound_duration"},
    fixed=dict.fromkeys(_NOT_FOR_CLIENTS, LEFT_OUT)  # Those that a route takes never come to this table.
    | each("scheduler sampler sampler_name guider timesteps guidance_rescale eta cache quantize", LEFT_OUT)
    # OpenAI
    | each("style complexity markup svg previous_request_id encrypted_edit_state", LEFT_OUT)
    | each("frame_count frame_duration_ms input_fidelity", LEFT_OUT)
    | each("stream partial_images", OFF)
    | {"background": ("auto", "opaque"), "quality": ("auto", "standard", "default")}
    # vLLM-Omni
    | each("system_prompt sys_type bot_task layers short_edge guidance_scale_2 boundary_ratio", LEFT_OUT)
    | each("reference_image source_video source_audio video_noise_mask audio_noise_mask", LEFT_OUT)
    | each("action_space action_video observation robot_obs history_length use_state", LEFT_OUT)
    | each("image_height image_width conditioning_fps format_prompt_as_json deterministic_seed", LEFT_OUT)
    | each("start_time_seconds enable_frame_interpolation show_control_condition show_input", OFF)
    | {"share_vision_temporal_positions": ON, "max_sequence_length": (4096,)}
    # SGLang
    | each("task_type reference_image_files vae_decoder cache_dit_params x264_preset output_path", LEFT_OUT)
    | each("progressive_mode progressive_levels progressive_delta perf_dump_path", LEFT_OUT)
    | each("enable_teacache enable_cache_dit enable_upscaling", OFF)
    | {"output_quality": ("default",)},
    harmless=names_in("moderation true_cfg_scale generator_device vae_use_slicing vae_use_tiling")
    | names_in("allow_dynamic_batching return_stage_metrics profile profile_all_stages num_profiled_timesteps")
    # These only tune what `enable_frame_interpolation` and `enable_upscaling` would turn on.
    | names_in("frame_interpolation_exp frame_interpolation_scale frame_interpolation_model_path")
    | names_in("upscaling_scale upscaling_model_path"),
)
LORA = Dialect(
    aliases={"lora_name": "name", "lora_scale": "scale"} | each("lora_path local_path", "path"),
    harmless=names_in("int_id lora_int_id"),
    ignores_unknown=False,
)
