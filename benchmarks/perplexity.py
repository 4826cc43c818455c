"""What each kind of `quantize` costs a real language model: `python -m benchmarks.perplexity`.

It calls the network itself, whose FP8 matmuls a CPU emulates in float32. A pipeline would refuse them there.
"""

from pathlib import Path
from typing import get_args

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

import omni_kernels as kernels
from omni_models.layers.attend import PrefixAttention
from omni_models.llm.causal import CausalLM
from omni_pipelines.spec.quantization import Quantize
from omni_pipelines.text.folder import read_text_folder

LICENSE = Path(__file__).parent.parent / "LICENSE"


@torch.inference_mode()
def log_probabilities(model: CausalLM, ids: Tensor) -> Tensor:
    """[tokens - 1, vocabulary]: the prediction of each token but the first."""
    rows = kernels.AttentionRows([len(ids)], None, ids.device)
    attend = PrefixAttention(None, None, rows, causal=True)
    hidden_states = model(ids, torch.arange(len(ids)), [attend] * len(model.layers))
    return model.logits(hidden_states[:-1]).log_softmax(1)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", text: Path = LICENSE, window: int = 512) -> None:
    """Print the perplexity, the KL divergence from the exact model, and how often the likeliest token is the same.

    Args:
        text: Its white space is collapsed, since indentation is too easy to predict.
        window: The text is scored in separate runs of this many tokens.
    """
    exact = None
    for kind in (None, *get_args(Quantize)):
        parts = read_text_folder(model, torch.float32, {}, kind)
        ids = parts["tokenizer"](" ".join(text.read_text().split())).input_ids
        windows = torch.tensor(ids).split(window)
        predicted = torch.cat([log_probabilities(parts["model"], part) for part in windows])
        targets = torch.cat([part[1:] for part in windows])
        if exact is None:
            exact = predicted

        perplexity = F.nll_loss(predicted, targets).exp()
        divergence = F.kl_div(predicted, exact, reduction="batchmean", log_target=True)
        same = (predicted.argmax(1) == exact.argmax(1)).float().mean()
        figures = f"perplexity {perplexity:.2f}, KL {divergence:.4f}, same first choice {same:.1%}"
        print(f"{kind or 'exact'}: {figures} on {len(targets)} tokens", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
