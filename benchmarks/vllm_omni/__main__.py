"""Times our contenders and vLLM-Omni's in the same rounds, after a warm-up, and checks that the latents agree."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import tyro
from torch import Tensor

from benchmarks import denoising
from benchmarks.comparison import compare_all
from benchmarks.denoising import Row
from benchmarks.machine import describe_machine, fastest_peer_dtype
from benchmarks.models import TOKENIZER, load_ours, quarter_checkpoint
from benchmarks.vllm_omni.cpu_port import import_for_cpu
from benchmarks.vllm_omni.peer import Peer
from omni_pipelines import Cosmos3ImagePipeline
from omni_pipelines.apps.comparison import TOLERANCES, Comparison

RowName = Literal["short", "caption", "clip", "long"]


def _load_int8_every_step(folder: Path) -> Cosmos3ImagePipeline:
    pipeline = OURS["int8"](folder)
    pipeline.transformer.full_precision_steps = 0
    return pipeline


OURS: dict[str, Callable[[Path], Cosmos3ImagePipeline]] = {
    "float32": partial(load_ours, dtype=torch.float32),
    "bfloat16": partial(load_ours, dtype=torch.bfloat16),
    "int8": partial(load_ours, dtype=torch.bfloat16, quantize="int8-dynamic"),
    "int8-every-step": _load_int8_every_step,
}
PEERS: dict[str, Callable[[Path, torch.dtype], Peer]] = {
    "eager": Peer,
    "compiled": partial(Peer, compiled=True),
}


def _our_job(pipeline: Cosmos3ImagePipeline, row: Row) -> Callable[..., Tensor]:
    call = partial(denoising.our_call(pipeline, row), latents=row.noise())
    return lambda **changes: call(**changes)[0]


def _peer_job(peer: Peer, row: Row) -> Callable[..., Tensor]:
    arguments = row.arguments(peer.stock.text_tokenizer)
    del arguments["output_type"]
    return partial(peer, **arguments, latents=row.noise())


def measure(
    row: Row, ours: dict[str, Cosmos3ImagePipeline], peers: dict[str, Peer], repeats: int
) -> dict[tuple[str, str], Comparison]:
    our_jobs = {name: _our_job(pipeline, row) for name, pipeline in ours.items()}
    peer_jobs = {f"vLLM-Omni {name}": _peer_job(peer, row) for name, peer in peers.items()}
    for job in (our_jobs | peer_jobs).values():
        job(num_inference_steps=1)
    with torch.compiler.set_stance("fail_on_recompile"):  # The warm-up has to pay for all compiling.
        return compare_all(our_jobs, peer_jobs, repeats)


def main(
    rows: tyro.conf.Positional[tuple[RowName, ...]] = ("short", "caption", "clip", "long"),
    peer_dtype: Literal["float32", "bfloat16"] | None = None,
    ours: tuple[str, ...] = tuple(OURS),
    peers: tuple[str, ...] = tuple(PEERS),
    repeats: int = 3,
    overrides: tyro.conf.OmitArgPrefixes[denoising.Overrides] = denoising.AS_DEFINED,
    tokenizer: str = TOKENIZER,
    site: Path = Path("build/vllm-omni"),
) -> None:
    """Time rows against vLLM-Omni on the CPU. Use an otherwise idle machine.

    Args:
        rows: See docs/performance.md.
        peer_dtype: The default is bfloat16 on a CPU with instructions for it, and float32 on any other.
        ours: Our contenders.
        peers: The forms of vLLM-Omni. Its own default is `compiled`.
        repeats: Rounds, in each of which every contender runs once.
        tokenizer: A Hub id, or a folder for a machine with no network.
        site: The folder that vLLM-Omni's wheels are unpacked in.
    """
    for chosen, known in ((ours, OURS), (peers, PEERS)):
        if not chosen or not set(chosen) <= set(known):
            sys.exit(f"Choose from {', '.join(known)} (got {', '.join(chosen) or 'nothing'}).")
    peer_precision = getattr(torch, peer_dtype) if peer_dtype else fastest_peer_dtype()

    folder = quarter_checkpoint(tokenizer)
    pipelines = {name: OURS[name](folder) for name in ours}
    tolerances = {name: max(TOLERANCES[pipelines[name].dtype], TOLERANCES[peer_precision]) for name in ours}
    import_for_cpu(site)
    their_pipelines = {name: PEERS[name](folder, peer_precision) for name in peers}
    print(f"{describe_machine()}; vLLM-Omni in {peer_precision}")

    def agrees(name: str) -> bool:
        print(f"{overrides.title(name)}:", flush=True)
        results = measure(overrides.apply(denoising.ROWS[name]), pipelines, their_pipelines, repeats)
        for (contender, _), result in results.items():
            print(f"  {contender}: {result}", flush=True)
        return all(result.error <= tolerances[contender] for (contender, _), result in results.items())

    if differing := [name for name in rows if not agrees(name)]:
        sys.exit(f"The outputs differ in {', '.join(differing)}.")


if __name__ == "__main__":
    tyro.cli(main)
