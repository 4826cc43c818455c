"""JSON captions as long as the ones that Cosmos3 is prompted with."""

import json
from itertools import cycle, islice
from typing import Any

from transformers import PreTrainedTokenizerFast

_THINGS = [
    ("A copper kettle with a curved spout", "Hammered all over, darker near the base, with a handle wrapped in cane"),
    ("A loaf of rye bread on a slate board", "Dusted with flour and split along the top, two slices leaning on it"),
    ("A tabby cat asleep on a folded blanket", "One paw over its nose, its tail hanging from the edge of the bench"),
    ("A jar of wild flowers by the window", "Cornflowers, poppies and tall grasses in cloudy green glass, half full"),
    ("An enamel lamp hanging from a beam", "Cream with a chipped blue rim, switched off, its cord tied in a loop"),
]
_PLACES = ["Left foreground", "Centre of the frame", "Right, in the middle distance", "Far back, softly out of focus"]


def caption(subjects: int) -> dict[str, Any]:
    things = zip(islice(cycle(_THINGS), subjects), cycle(_PLACES), strict=False)
    return {
        "subjects": [
            {"description": name, "appearance_details": details, "location": place, "number_of_subjects": 1}
            for (name, details), place in things
        ],
        "background_setting": "A farmhouse kitchen with whitewashed walls and a long oak table, early in the morning.",
        "lighting": {"conditions": "Low sun through a small window", "shadows": "Long and soft, falling to the right"},
        "style_medium": "Photograph",
    }


def caption_of_length(tokenizer: PreTrainedTokenizerFast, tokens: int) -> str:
    """Whole subjects, and then a closing remark one word at a time, up to exactly `tokens`."""

    def text(subjects: int, words: int) -> str:
        return json.dumps(caption(subjects) | {"context": "A" + " still" * words + " morning"})

    def length(text: str) -> int:
        return len(tokenizer(text, add_special_tokens=False).input_ids)

    subjects = next(count for count in range(tokens) if length(text(count + 1, 0)) > tokens)
    return text(subjects, tokens - length(text(subjects, 0)))
