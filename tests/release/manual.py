"""The names and arguments that the manual shows: the README, docs/ and the notebooks.

A signature is written as in Python. A name before `/` is shown only by its place, `=...` is a default that the manual
does not state, and `**` stands for further options, which test_programs.py passes. None is a name that is only read.
"""

EVERY_ARGUMENT = "*"  # The manual refers to `help(pipe.__call__)` for these.


def attributes(names):
    return dict.fromkeys(names.split())


EXPORTS = attributes(
    "CheckpointError UnsafeContentError ImageOutput VideoOutput JobResult TextUpdate TokenLogprobs"
) | {
    "CosmosActionCondition": EVERY_ARGUMENT,
    "DemoLimits": "*, max_pixels=1114112, max_frames=401, max_steps=..., max_images=..., queue_size=16, "
    "max_prompt_characters=30000",
    "DemoLimits.suited_to": "pipe, /",
    "InputProcessor.supports_tokenization_cache": None,
    "KVCacheConfig": "*, use_kv_cache_manager_v2='auto', max_tokens=..., max_gpu_total_bytes=..., "
    "free_gpu_memory_fraction=..., profile_memory=True, tokens_per_block=32, enable_block_reuse=True, "
    "enable_partial_reuse=True, host_cache_size=0, disk_cache_size=0, disk_cache_path=..., "
    "secondary_offload_min_priority=35, max_util_for_resume=0.95",
    "Parallelism": "*, guidance_ranks=..., shard_weights=False, timeout_seconds=600",
    "SeaCacheConfig": "*, threshold=0.25, max_consecutive_cached=2, retention_steps=1, cache_end_steps=1, "
    "residual_order=1, power_exp=3",
    "ServerLimits": "*, max_body_bytes=2**26, max_pixels=1536*1024, max_input_pixels=2**25, max_frames=401, "
    "max_steps=200, max_samples=10, max_new_tokens=8192, max_texts=256, queue_size=64, idle_seconds=30, "
    "keep_seconds=3600, max_stored_bytes=2**32",
    "TextPipeline.from_pipe": "pipe, /",
    "TextPipeline.from_pretrained": "name, /, **options",
    "TokenizationCacheConfig": "*, max_entries=65536, max_characters=2**24, piece_characters=1024",
    "Upsampler": "llm, instruction=..., *, plain_text=..., **settings",
    "build_app": "pipe, llm=None",
    "build_demo": "pipe, /, *, limits=...",
    "load_jobs": "jobs, /, *, allow_urls=..., **defaults",
    "read_metadata": "path",
    "render_batch": "jobs, folder, /, model=..., *, progress=..., shard=..., allow_urls=...",
    "train_lora": "model, data, output, /, **settings",
}

CLASS_METHODS = {
    "from_pretrained": "name, /, *, device_map=..., low_memory=..., quantize=..., lora=..., cuda_graphs=..., "
    "compile=..., attention_backend=..., parallel=..., **options",
    "from_pipe": "pipe, /, **components",
}
PIPELINE = attributes("scheduler transformer guidance_scale num_timesteps tokenization_stats") | {
    "__call__": EVERY_ARGUMENT,
    "to": "device, /",
    "save_pretrained": "folder, /",
    "set_progress_bar_config": "*, disable, **options",
    "enable_cache": "config, calibrator=..., /",
    "disable_cache": "",
    "enable_pass_sharing": "*, max_tokens=4096",
    "disable_pass_sharing": "",
    "enable_cuda_graphs": "",
    "compile": "*, cuda_graphs=..., **options",
    "enable_model_cpu_offload": "",
    "enable_sequential_cpu_offload": "",
    "enable_group_offload": "device, /, **options",
    # These work as in diffusers, and so under its names.
    "load_lora_weights": "source, /, adapter_name=..., *, hotswap=...",
    "set_adapters": "adapter_names, adapter_weights=...",
    "delete_adapters": "adapter_names",
    "set_lora_device": "adapter_names, device",
    "lora_state_dict": "source, /",
    "save_lora_weights": "save_directory, transformer_lora_layers",
    **dict.fromkeys(["fuse_lora", "unfuse_lora", "unload_lora_weights", "enable_lora", "disable_lora"], ""),
    **dict.fromkeys(["get_list_adapters", "get_active_adapters", "enable_lora_hotswap"], ""),
}
OWN_PIPELINE = PIPELINE | {
    "check_arguments": "**arguments",
    "default_arguments": "",
    "encode": "media, /",
    "decode": "latents, /",
    "noise": "seed, /",
    "sweep": "prompt, /, **arguments",
}
RESULT = attributes("seeds settings stats cache captions") | {"save": "path, /, *, metadata=..., format=..."}

# Objects go by the names of their variables, because the manual does not name all of their classes.
MEMBERS = {
    "Cosmos3ImagePipeline": CLASS_METHODS | {"check_arguments": "**arguments"},
    "Cosmos3VideoPipeline": CLASS_METHODS,
    "Cosmos3TransferPipeline": CLASS_METHODS,
    "Cosmos3ActionPipeline": CLASS_METHODS,
    "Cosmos3OmniPipeline": CLASS_METHODS,
    "pipe": OWN_PIPELINE,
    "videos": OWN_PIPELINE | {"extend": "video, prompt, *, num_frames=..., chunk_frames=..., **arguments"},
    "transfer": OWN_PIPELINE,
    "robot": OWN_PIPELINE,
    "drop_in": PIPELINE,
    "pipe.sessions": attributes("nbytes names")
    | {"limit": "*, max_bytes=..., max_tokens=..., max_sessions=...", "release": "name", "clear": ""},
    "pipe.transformer": {
        "enable_cache": "config, /",
        "set_attention_backend": "name, /",
        "reset_attention_backend": "",
        "add_adapter": "adapter_config, adapter_name=...",
        "load_lora_adapter": "source, /, *, adapter_name=..., hotswap=...",
        "save_lora_adapter": "save_directory, adapter_name=...",
    },
    "image_result": RESULT | attributes("images"),
    "image_result.stats": attributes(
        "steps passes_run passes_skipped text_tokens_computed text_tokens_reused steps_shared seconds"
    ),
    "video_result": RESULT | attributes("frames audio sample_rate"),
    "transfer_result": RESULT | attributes("frames"),
    "action_result": RESULT | attributes("frames actions"),
    "drop_in_result": attributes("video sound action"),
    "image_sweep": attributes("images settings outputs") | {"save": "path, /"},
    "video_sweep": attributes("frames"),
    "llm": attributes("has_vision kv_cache_stats tokenization_stats")
    | {
        "__call__": "prompt, /, *, seed=..., each=..., cancel=..., on_update=..., **settings",
        "stream": "prompt, /, **settings",
        "drafts": "prompt, /, **settings",
        "encode": "text",
        "embed": "texts, *, dimensions=None",
        "score": "chats",
        "clear_cache": "",
        "enable_cuda_graphs": "",
        "compile": "*, cuda_graphs=..., **options",
    },
    "text_result": attributes("texts token_ids seeds logprobs finish_reasons passes prompt_tokens reused_tokens"),
    "job": {"as_row": ""},
    "batch_report": attributes("rendered skipped"),
}
NAMES = EXPORTS | {f"{owner}.{name}": text for owner, members in MEMBERS.items() for name, text in members.items()}
