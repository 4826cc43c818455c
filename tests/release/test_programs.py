"""Calls hold the options that no signature names, and the manual's defaults. Add calls and change none."""

import pytest
import torch

from omni_pipelines import (
    Cosmos3ImagePipeline,
    Cosmos3VideoPipeline,
    InputProcessor,
    KVCacheConfig,
    TextPipeline,
    TokenizationCacheConfig,
    load_jobs,
)
from tests.release import jobs
from tests.release.records import assert_holds, each_release, read

CHAT = [{"role": "user", "content": "a red cube"}]
HUB = {"revision": None, "cache_dir": None, "token": False, "local_files_only": True, "force_download": False}


@pytest.mark.parametrize("spelling", ["torch_dtype", "dtype"])
def test_a_pipeline_takes_its_loading_options(spelling):
    other = jobs.load()
    pipe = Cosmos3ImagePipeline.from_pretrained(
        "mini",
        **{spelling: torch.bfloat16},
        **HUB,
        device_map="cpu",
        low_memory=True,
        quantize=None,
        lora=None,
        cuda_graphs=False,
        compile=False,
        attention_backend=None,
        parallel=None,
        vae=other.vae,
        scheduler=other.scheduler,
        sound_tokenizer=None,
        enable_tokenization_cache=True,
        safety_checker=None,
        enable_safety_checker=False,
    )
    assert (pipe.vae, pipe.scheduler) == (other.vae, other.scheduler)
    assert next(pipe.transformer.parameters()).dtype == torch.bfloat16


def test_nano_keeps_its_default_arguments(folder_of):
    pipe = jobs.load(model=folder_of("nano"))
    image = {"width": 960, "height": 960, "num_inference_steps": 50, "guidance_scale": 4, "flow_shift": 3}
    video = {"width": 1280, "height": 720, "num_inference_steps": 35, "guidance_scale": 6, "flow_shift": 10}
    assert_holds(pipe.default_arguments(), image)
    assert_holds(Cosmos3VideoPipeline.from_pipe(pipe).default_arguments(), video | {"num_frames": 189, "fps": 24})


def test_a_language_model_takes_its_options_and_settings(llm_folder):
    llm = TextPipeline.from_pretrained(
        llm_folder("qwen3"),
        torch_dtype=torch.float32,
        kv_cache_config=KVCacheConfig(max_tokens=1024),
        enable_tokenization_cache=TokenizationCacheConfig(),
        input_processor=InputProcessor,
        max_batch_size=2,
        max_batch_tokens=64,
        max_new_tokens=3,
    )
    sampling = {"temperature": 0.7, "top_k": 0, "top_p": 0.9, "seed": 1, "logprobs": 2}
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1}
    ends = {"stop": ["never"], "stop_token_ids": [], "ignore_eos": True, "forbidden_token_ids": [5]}
    others = {"chat_template_kwargs": {"enable_thinking": False}, "cache_salt": "alice", "priority": 50}
    result = llm([CHAT, CHAT], each=[{}, {"max_new_tokens": 1}], **sampling, **penalties, **ends, **others)
    assert [len(logprobs) for logprobs in result.logprobs] == [3, 1]
    assert llm(CHAT, json_schema={"enum": [7]}).texts == ["7"]


@pytest.mark.parametrize(
    "stated",
    [
        {"decoding_strategy": "fast_dllm_v2", "block_size": 32, "sub_block_size": 8, "use_block_cache": False},
        {"decoding_strategy": "multi_bd", "buffer_size": 4, "add_block_threshold": 0.1, "semi_complete_threshold": 0.9},
    ],
    ids=lambda settings: settings["decoding_strategy"],
)
def test_block_diffusion_keeps_its_defaults(stated):
    llm = TextPipeline.from_pretrained("mini-text")
    explicit = llm(CHAT, threshold=0.9, max_new_tokens=256, **stated)
    default = llm(CHAT, decoding_strategy=stated["decoding_strategy"])
    assert (default.token_ids, default.passes) == (explicit.token_ids, explicit.passes)


def test_jobs_keep_their_columns():
    row = {"prompt_template": "a {colour} cube", "name_template": "{colour}-{seed:03}.gif", "pipeline": "video"}
    grid = {"grid": {"colour": ["red", "blue"]}, "seed": 1, "guidance": 2, "frames": 5, "#note": "", "_note": ""}
    rows = [job.as_row() for job in load_jobs([row | grid], steps=10)]
    assert [row["name"] for row in rows] == ["red-001.gif", "blue-001.gif"]
    assert_holds(rows[1], {"prompt": "a blue cube", "num_inference_steps": 10, "guidance_scale": 2, "num_frames": 5})


@each_release(having="training")
def test_training_takes_its_settings(release, copy):
    """These are the stated defaults, or settings that leave the weights alone, so the released run accepts them."""
    adam = {"adam_beta1": 0.9, "adam_beta2": 0.95, "adam_epsilon": 1e-6, "adam_weight_decay": 0, "max_grad_norm": 0.1}
    data = {"instance_prompt": None, "caption_column": "prompt", "caption_dropout": 0.1, "max_frames": 9, "seed": 42}
    memory = {"low_memory": True, "gradient_checkpointing": True, "text_cache_bytes": 0, "mixed_precision": None}
    schedule = {"lr_scheduler": "cosine", "flow_shift": None, "lora_alpha": None, "gradient_accumulation_steps": 1}
    reports = {"validation_prompt": "a cube", "validation_steps": 9, "checkpoints_total_limit": 1, "report_to": None}
    jobs.train(max_train_steps=None, num_train_epochs=3, **adam, **data, **memory, **schedule, **reports)
    assert read("training/training.json")["steps"] == 5
    assert [path.name for path in copy.glob("training/checkpoint-*")] == ["checkpoint-5"]
