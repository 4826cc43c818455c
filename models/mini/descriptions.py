"""What `mini-text` learns: a short prompt, and a full description of it in words that `mini` knows."""

import re
import zlib
from dataclasses import replace
from random import Random

from mini.phrasing import Claims, describe
from mini.scenes import COLOURS, MOTIONS, SHAPES, TABLES, random_scene

AT = {"left": "on the left", "middle": "in the middle", "right": "on the right"}
# A description chooses its opening and its style, so that not every token is certain.
OPENINGS = ("A 3d render of", "A photo of", "A picture of")
STYLES = (
    "studio lighting, soft shadows, seen from the front, sharp focus, highly detailed, clean composition",
    "daylight, against a grey wall, seen from the front, high quality, very crisp, minimalist, no text",
)


def is_held_out(prompt: str) -> bool:
    """One prompt in ten, by its text alone, is never trained on."""
    return zlib.crc32(" ".join(re.findall(r"\w+", prompt.lower())).encode()) % 10 == 0


def random_prompt(rng: Random) -> tuple[str, Claims]:
    motion = rng.choice(MOTIONS) if rng.random() < 0.15 else None
    scene = random_scene(rng, 1 if motion or rng.random() < 0.55 else 2)
    if rng.random() < 0.5:
        prompt, claims = describe(rng, scene, motion)
        known = all(None not in solid for solid in claims.solids.values())
        return (tidy(prompt) if rng.random() < 0.7 else prompt, claims) if known else random_prompt(rng)
    solids, placed = rng.sample(scene.solids, len(scene.solids)), not motion and rng.random() < 0.6
    if not placed:
        solids = [replace(solid, x={1: (64,), 2: (32, 96)}[len(solids)][n]) for n, solid in enumerate(solids)]
    table = scene.table if rng.random() < 0.5 else None
    things = [f"{rng.choice(('a ', 'a ', ''))}{s.colour} {s.shape}" + f" {AT[s.place]}" * placed for s in solids]
    prompt = " and ".join(things) + f" moving {motion}" * bool(motion) + f" on a {table} table" * bool(table)
    prompt = prompt.replace("a orange", "an orange") + rng.choice(("", "", "."))
    claims = Claims({solid.place: (solid.colour, solid.shape) for solid in solids}, table, motion)
    return prompt.capitalize() if rng.random() < 0.3 else prompt, claims


def tidy(prompt: str) -> str:
    return re.sub(r" ([,.:;!?])", r"\1", prompt).strip()


def description(rng: Random, claims: Claims) -> str:
    where = dict.fromkeys(AT, f"moving {claims.motion}") if claims.motion else AT
    things = [
        f"a {colour} {shape} {where[place]}".replace("a orange", "an orange")
        for place, (colour, shape) in claims.solids.items()
    ]
    table = claims.table or rng.choice(list(TABLES))
    opening = "A video of" if claims.motion else rng.choice(OPENINGS)
    return f"{opening} {' and '.join(things)}, on a {table} table, {rng.choice(STYLES)}, in a quiet room."


def keeps(text: str, claims: Claims) -> bool:
    """Whether a description has exactly the claimed solids, each in its place, and the claimed table and motion."""
    solid = rf"({'|'.join(COLOURS)}) ({'|'.join(SHAPES)}) (?:on the|in the|moving) (\w+)"
    wanted = [(colour, shape, claims.motion or place) for place, (colour, shape) in claims.solids.items()]
    same_solids = sorted(re.findall(solid, text)) == sorted(wanted)
    return same_solids and ("moving" in text) == bool(claims.motion) and f"{claims.table or ''} table" in text
