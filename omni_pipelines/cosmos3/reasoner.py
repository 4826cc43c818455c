"""Runs the text tower as a language model, wherever an offload keeps the weights."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from diffusers.utils.accelerate_utils import apply_forward_hook

from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_pipelines.diffusion.engine import Engine


@contextmanager
def room_for_reasoner(transformer: Cosmos3VFMTransformer, engine: Engine) -> Iterator[None]:
    """A streamed text tower is read in whole, so its reasoner has to be built and dropped inside this block."""
    # The reasoner bypasses the transformer's `forward`, which is where model offload would fetch the weights.
    apply_forward_hook(lambda _: None)(transformer)
    if transformer.text_source is None:
        yield
        return
    with engine.paused(), _generation_tower_on_the_host(transformer):
        yield


@contextmanager
def _generation_tower_on_the_host(transformer: Cosmos3VFMTransformer) -> Iterator[None]:
    """Makes room on a GPU for a streamed text tower."""
    if transformer.shards is not None:  # Sharded weights already leave enough room.
        yield
        return
    device = transformer.device
    transformer.release_graphs()
    try:
        transformer.gen_layers.to("cpu")
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They would keep the text tower while the other comes back.
        raise
    finally:
        gc.collect()
        transformer.gen_layers.to(device)
