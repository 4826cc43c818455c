"""Runs the text tower as a language model, wherever an offload keeps the weights."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from diffusers.utils.accelerate_utils import apply_forward_hook

from omni_models.cosmos3 import residency
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_pipelines.cosmos3.auto_placement import AutoPlacement
from omni_pipelines.diffusion.engine import Engine


@contextmanager
def room_for_reasoner(transformer: Cosmos3VFMTransformer, engine: Engine) -> Iterator[None]:
    """A streamed text tower is read in whole, so its reasoner has to be built and dropped inside this block."""
    # The reasoner bypasses the transformer's `forward`, which is where model offload would fetch the weights.
    apply_forward_hook(lambda _: None)(transformer)
    if transformer.text_source is None:
        yield
        return
    placement = AutoPlacement.of(transformer)
    with placement.lent() if placement else nullcontext(), engine.paused(), _generation_tower_on_the_host(transformer):
        yield


@contextmanager
def _generation_tower_on_the_host(transformer: Cosmos3VFMTransformer) -> Iterator[None]:
    """Makes room on a GPU for a streamed text tower."""
    if transformer.shards is not None:  # Sharded weights already leave enough room.
        yield
        return
    device, resident = transformer.device, residency.resident_layers(transformer)
    is_automatic = AutoPlacement.of(transformer) is not None
    transformer.release_graphs()
    try:
        if is_automatic:
            residency.keep_layers(transformer, 0)
        else:
            transformer.gen_layers.to("cpu")
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They would keep the text tower while the other comes back.
        raise
    finally:
        gc.collect()
        if is_automatic:
            residency.keep_layers(transformer, resident)
        else:
            transformer.gen_layers.to(device)
