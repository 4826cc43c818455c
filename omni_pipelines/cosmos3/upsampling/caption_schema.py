"""The keys of Cosmos3's captions: as a form to show a language model, and as the schema that it has to keep to."""

from typing import Any

_SUBJECT = {
    "description": "what it is",
    "appearance_details": "materials, colours, textures",
    "relationship": "to the other subjects",
    "location": "in the frame",
    "relative_size": "in the frame",
    "orientation": "which way it faces",
    "pose": "",
    "number_of_subjects": 1,
}
_SCENE = {
    "background_setting": "the place, and what lies behind the subjects",
    "lighting": {"conditions": "", "direction": "", "shadows": "", "illumination_effect": ""},
    "aesthetics": {"composition": "", "color_scheme": "", "mood_atmosphere": "", "patterns": ""},
    "cinematography": {"framing": "", "camera_angle": "", "depth_of_field": "", "focus": "", "lens_focal_length": ""},
    "style_medium": "such as photograph, 3D render or oil painting",
    "artistic_style": "",
    "context": "what is going on, and why",
    "text_and_signage_elements": ["only lettering that the request asks for, quoted exactly"],
}
IMAGE_FORM = {
    "subjects": [_SUBJECT],
    "subject_details": {"a name for each notable part": "a close look at it"},
    **_SCENE,
    "quadrant_scan": dict.fromkeys(("top_left", "top_right", "bottom_left", "bottom_right", "absolute_center"), ""),
    "comprehensive_t2i_caption": "the whole picture in one paragraph",
}
VIDEO_FORM = {
    "subjects": [_SUBJECT | {"action": "what it does", "state_changes": "how it changes"}],
    **_SCENE,
    "cinematography": {"camera_motion": "", **_SCENE["cinematography"]},  # type: ignore[dict-item]
    "actions": [{"time": "0:00-0:02", "description": ""}],
    "segments": [{"segment_index": 0, "time_range": "0:00-0:02", "description": "", "key_changes": "", "camera": ""}],
    "transitions": [],
    "temporal_caption": "the whole clip in one paragraph, in the order of events",
}
# These bounds end a model that repeats itself.
_MOST_CHARACTERS = 500
_MOST_CHARACTERS_IN_SUMMARY = 2000
_MOST_ITEMS = 8


def schema_of(form: Any, key: str = "") -> dict[str, Any]:
    """Every key of the form is required, in the form's order. `key` is the form's own, within its parent."""
    if key == "subject_details":  # The model chooses these keys.
        return {"type": "object", "additionalProperties": schema_of(""), "maxProperties": _MOST_ITEMS}
    if isinstance(form, dict):
        properties = {name: schema_of(value, name) for name, value in form.items()}
        return {"type": "object", "properties": properties, "required": list(form), "additionalProperties": False}
    if isinstance(form, list):
        return {
            "type": "array",
            "items": schema_of(form[0] if form else ""),
            "maxItems": _MOST_ITEMS,
            "minItems": int(key == "subjects"),
        }
    if isinstance(form, int):
        return {"type": "integer", "minimum": 0, "maximum": 999}
    return {"type": "string", "maxLength": _MOST_CHARACTERS_IN_SUMMARY if key.endswith("caption") else _MOST_CHARACTERS}
