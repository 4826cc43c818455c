import pytest

from omni_pipelines import ServerLimits


@pytest.mark.parametrize(
    ("options", "to_embed", "most"),
    [
        ({}, False, 256),
        ({}, True, 2048),
        ({"max_texts": 4}, True, 4),
        ({"max_texts": 4, "max_embeddings": 9}, True, 9),
        ({"max_embeddings": 9}, False, 256),
    ],
)
def test_the_most_texts_in_a_request(options, to_embed, most):
    limits = ServerLimits(**options)
    limits.require_texts(most, to_embed=to_embed)
    with pytest.raises(ValueError, match=f"allows {most:,}"):
        limits.require_texts(most + 1, to_embed=to_embed)
