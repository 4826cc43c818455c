"""Networks and checkpoint reading. Modules hold weights, never the state of a request."""

from omni_models.checkpoint import CheckpointError
from omni_models.cosmos3.inputs import Branch, Segment, TextCache
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.ranks import Parallelism

__all__ = ["Branch", "CheckpointError", "Cosmos3VFMTransformer", "Parallelism", "Segment", "TextCache"]
