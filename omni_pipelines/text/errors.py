"""The errors that callers of the text pipeline tell apart."""

from omni_pipelines.spec.errors import ArgumentError


class ContextLengthError(ArgumentError):
    """A prompt and `max_new_tokens` need more tokens than the model has positions, or than the K/V cache holds."""
