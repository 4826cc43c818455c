"""llama.cpp as an optional peer. It is used if `llama-bench` is on the PATH, as from conda-forge's llama.cpp."""

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import torch

from omni_models.llm.causal import CausalLM


def is_installed() -> bool:
    return shutil.which("llama-bench") is not None


def write_gguf(model: CausalLM, path: Path) -> None:
    """A Llama's weights in float32, for timing alone: it has no tokenizer, and Q and K keep transformers' order."""
    spec = model.spec
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(spec.max_position_embeddings)
    writer.add_block_count(spec.num_hidden_layers)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(spec.intermediate_size)
    writer.add_head_count(spec.num_attention_heads)
    writer.add_head_count_kv(spec.num_key_value_heads)
    writer.add_layer_norm_rms_eps(spec.rms_norm_eps)
    writer.add_rope_freq_base(spec.rope_theta)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, spec.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(model.keys.published(name), try_suffixes=[".weight"]), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds_for(path: Path, prompt_tokens: int, new_tokens: int) -> float:
    """One request on as many threads as torch has, after llama-bench's own warm-up and without the loading."""
    command = ["llama-bench", "-m", str(path), "-t", str(torch.get_num_threads()), "-r", "1", "-o", "json"]
    command += ["-p", "0", "-n", "0", "-pg", f"{prompt_tokens},{new_tokens}"]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return result["avg_ns"] / 1e9
