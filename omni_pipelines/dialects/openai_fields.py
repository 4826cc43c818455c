"""The text fields of OpenAI's API, vLLM and SGLang that are not ours, and what each means for a request."""

from omni_pipelines.dialects.http_dialect import EVERY_ROUTE, LEFT_OUT, OFF, ON, STRICT, Dialect, each, names_in

_TEXT = EVERY_ROUTE | Dialect(
    aliases={"extra_key": "cache_salt"},
    fixed=each("messages prompt input input_ids prompt_embeds lora chat_template documents task", LEFT_OUT)
    | each("truncate_prompt_tokens mm_processor_kwargs media_io_kwargs images_config video_config", LEFT_OUT)
    | each("guardrails moderation", OFF)  # No text is checked.
    | {"add_special_tokens": ON},
    harmless=names_in("truncation_side custom_labels prompt_cache_key prompt_cache_options prompt_cache_retention"),
)
COMPLETION = _TEXT | Dialect(
    aliases=each("max_new_tokens max_completion_tokens max_output_tokens", "max_tokens")
    | {"min_tokens": "min_new_tokens", "guided_json": "json_schema", "stop_sequences": "stop", "random_seed": "seed"},
    # OpenAI
    fixed=each("functions logit_bias suffix audio web_search_options instructions top_logprobs", LEFT_OUT)
    | {"function_call": ("none", "auto"), "modalities": (["text"],), "verbosity": ("medium",)}
    # vLLM
    | each("structured_outputs structural_tag guided_regex guided_choice guided_grammar", LEFT_OUT)
    | each("bad_words allowed_token_ids logits_processors logprob_token_ids prompt_logprobs", LEFT_OUT)
    | each("thinking_token_budget repetition_detection kv_transfer_params", LEFT_OUT)
    | each("chat_template_kwargs reasoning_effort enable_thinking", LEFT_OUT)
    | each("use_beam_search include_stop_str_in_output echo continue_final_message", OFF)
    | each("return_token_ids return_tokens_as_token_ids return_prompt_text", OFF)
    | each("skip_special_tokens spaces_between_special_tokens length_penalty include_reasoning", ON)
    # SGLang
    | each("regex ebnf stop_regex custom_logit_processor session_params thinking reasoning", LEFT_OUT)
    | each("max_dynamic_patch min_dynamic_patch", LEFT_OUT)
    | each("no_stop_trim use_audio_in_video return_hidden_states return_prompt_token_ids return_meta_info", OFF)
    | each("separate_reasoning stream_reasoning", ON)
    # transformers, llama.cpp and Ollama
    | each("do_sample max_length n_predict num_predict repeat_penalty grammar format system", LEFT_OUT)
    | each("thinking_budget think", LEFT_OUT)
    | each("mirostat top_a", OFF)
    | each("num_beams num_return_sequences typical_p", ON),
    harmless=names_in("prediction guided_decoding_backend"),
)
CHAT = COMPLETION | Dialect(fixed={"add_special_tokens": OFF, "images": LEFT_OUT})
EMBEDDING = _TEXT | Dialect(
    aliases=each("output_dimension output_dimensionality", "dimensions"),
    fixed=each("input_type instruction instructions prompt_name embed_overrides pooling", LEFT_OUT)
    | each("normalize use_activation", ON)
    | {"truncate": (False, "NONE"), "embed_dtype": ("float32",), "endianness": ("native", "little")},
)

STREAM_OPTIONS = STRICT | Dialect(fixed={"continuous_usage_stats": OFF}, harmless=names_in("include_obfuscation"))
JSON_SCHEMA = STRICT | Dialect(harmless=names_in("name description strict"))
MESSAGE = Dialect(
    aliases={"reasoning": "reasoning_content"},
    fixed=each("function_call tools audio refusal images", LEFT_OUT) | each("prefix partial", OFF),
    harmless=names_in("annotations parsed cache_control"),
)
TOOL_CALL = Dialect(fixed={"type": ("function",), "custom": LEFT_OUT}, harmless=names_in("index"))
FUNCTION = Dialect(harmless=names_in("parsed_arguments"))  # OpenAI's client adds it to the calls that it returns.
TEXT_PART = Dialect(harmless=names_in("cache_control prompt_cache_breakpoint annotations"))
MEDIA_PART = STRICT | TEXT_PART | Dialect(harmless=names_in("type uuid content_hash modalities"))
