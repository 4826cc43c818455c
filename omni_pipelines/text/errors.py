"""The errors that callers of the text pipeline tell apart."""

from omni_pipelines.spec.errors import ArgumentError


class ContextLengthError(ArgumentError):
    """A prompt and its answer need more tokens than the model's positions, or than the whole K/V cache holds."""
