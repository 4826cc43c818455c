"""Says a scene in many ways, with words to ignore mixed in, so that `mini` learns to read and not to match."""

import re
from dataclasses import dataclass
from random import Random
from string import ascii_lowercase

from mini.scenes import PLACES, Scene

# A|B picks one at random. {name} is filled from SAYINGS or by the caller.
SAYINGS = {
    "red": "red|red|red|red|crimson|scarlet",
    "green": "green|green|green|green|green|emerald",
    "blue": "blue|blue|blue|blue|azure|navy",
    "yellow": "yellow|yellow|yellow|yellow|golden|gold",
    "purple": "purple|purple|purple|violet",
    "orange": "orange",
    "cube": "cube|cube|cube|box|block",
    "sphere": "sphere|sphere|sphere|ball|ball|orb|globe",
    "cone": "cone",
    "cylinder": "cylinder|cylinder|cylinder|cylinder|tube|pillar",
    "white": "white|white|white|white|pale",
    "black": "black|black|black|dark",
    "wooden": "wooden|wooden|wooden|wood|oak|brown",
    "left": "left",
    "middle": "middle|middle|center|centre",
    "right": "right",
    "anything": "object|shape|solid|thing|toy",
    "a": "a|a|a|an|the|one|a single||",
    "look": "|||||||small|big|large|shiny|glossy|matte|bright|smooth|plastic|simple|little|nice|tall|vivid|lovely",
    "verb": "||||sits|is|stands|rests|lies|sitting|standing|resting|placed|is placed|located|positioned",
    "surface": "table|table|table|table|desk|tabletop|surface|floor|background",
    "at": "on the|on the|at the|to the|in the|on the far|towards the|near the|at|",
    "side": "|||||side|hand side|of the picture|of the image|side of the frame|of the table|edge",
    "and": "and|and|and|, and|,|,|.|;|with|while|, plus|as well as",
    "beside": "and|and|and|next to|beside|with|near|,|alongside",
    "moves": "moving|moving|moving|moves|sliding|slides|rolling|rolls|is moving|gliding|going|travels|drifts",
    "way": "||||to the|to the|towards the|slowly|slowly to the|off to the",
    "opening": "||||||||a photo of|a picture of|an image of|a 3d render of|there is|draw|please make|show me|i want"
    "|a scene with|a still life with|a video of|we see|this shows|generate|render|close up :|can you paint",
    "style": "studio lighting|soft shadows|high quality|sharp focus|4k|highly detailed|minimalist|photorealistic"
    "|product photo|clean composition|beautiful|cinematic|daylight|in a quiet room|against a grey wall|nothing else"
    "|seen from the front|thank you|very crisp|it looks good|octane render|no text",
    "flaw": "blurry|distorted|low quality|ugly|noisy|watermark|text|deformed|artifacts",
    "thing": "{a} {look} {colour} {shape}|{a} {look} {colour} {shape}|{a} {look} {colour} {shape}|{a} {colour} {shape}"
    "|{a} {colour} {look} {shape}|{a} {look} {shape} {painted} {colour}",
    "painted": "in|that is|which is|painted|colored|coloured|,|is|, color :|",
    "placed": "{thing} {verb} {at} {place} {side}|{thing} {at} {place} {side}|{at} {place} {side} {there} {thing}",
    "there": "||,|,|is|there is|:|sits|stands|, we see|put",
    "table": "on {a} {look} {finish} {surface}|on a {finish} {surface}|, {finish} {surface}|{on} {a} {finish} {surface}"
    "|. the {surface} is {finish} .|on a {surface} {made} {finish}",
    "on": "on top of|atop|upon|over|against|with|across",
    "made": "that is|made of|of|in|painted",
}
METADATA = (
    "This image is of {size} resolution.",
    "The video is 1.1 seconds long and is of 8 FPS. This video is of {size} resolution.",
    "This image is not of {size} resolution.",
    "The video is not 1.1 seconds long and is not of 8 FPS. This video is not of {size} resolution.",
)
WORDS = sorted(
    set(re.findall(r"[a-z0-9]+", " ".join([*SAYINGS.values(), *METADATA, "128x128 from its user assistant"]).lower()))
)


@dataclass(frozen=True)
class Claims:
    """What a prompt asks for. None is left open; a solid with no stated place counts as the one it defaults to."""

    solids: dict[str, tuple[str | None, str | None]]  # place: (colour, shape)
    table: str | None = None
    motion: str | None = None


def _say(rng: Random, pattern: str, **given: str) -> str:
    def fill(match: re.Match[str]) -> str:
        return given[match[1]] if match[1] in given else _say(rng, SAYINGS[match[1]], **given)

    return re.sub(r"\{(\w+)\}", fill, rng.choice(pattern.split("|")))


def describe(rng: Random, scene: Scene, motion: str | None = None, *, from_image: bool = False) -> tuple[str, Claims]:
    """A prompt for the scene. With `from_image`, a first frame shows the scene and the prompt may say little."""
    omit = 0.4 if from_image else 0.03
    wanted, phrases = {}, []
    for solid in rng.sample(scene.solids, len(scene.solids)):
        colour, shape = (None if rng.random() < omit else value for value in (solid.colour, solid.shape))
        wanted[solid.place] = (colour, shape)
        words = {"colour": _say(rng, SAYINGS.get(colour or "", "")), "shape": _say(rng, SAYINGS[shape or "anything"])}
        phrases.append(words | {"place": _say(rng, SAYINGS[solid.place])})

    places = list(wanted)
    if len(places) == 2:
        parts = _relate(rng, phrases, places)
    else:
        default = {None: "middle", "left": "right", "right": "left"}[motion]
        unplaced = (from_image or places[0] == default) and rng.random() < (0.8 if motion else 0.55)
        parts = [_say(rng, "{thing} {verb}" if unplaced else "{placed}", **phrases[0])]
        if unplaced:
            wanted = {"middle": wanted[places[0]]}
        if motion:
            origin = "right" if motion == "left" else "left"
            across = f"|{{moves}} from {origin} to {motion}|{{moves}} from the {origin} to the {motion}"
            going = _say(rng, f"{{moves}} {{way}} {motion}|" * 5 + f"{{moves}} {motion}" + across * unplaced)
            if unplaced and rng.random() < 0.25:  # the way first, with the verb on either side of it
                going = _say(rng, f"{{way}} {motion} {{moves}}|{going} {{there}}")
                parts.insert(0, going)
            else:
                parts.append(going)

    table = scene.table if rng.random() > max(omit, 0.25) else None
    if table:
        spot = rng.choice([0, rng.randint(0, len(parts)), len(parts), len(parts)])
        parts.insert(spot, _say(rng, SAYINGS["table"], finish=_say(rng, SAYINGS[table])) + rng.choice(["", "", " ,"]))
    extras = [", " + _say(rng, "{style}") for _ in range(rng.choice([0, 0, 0, 1, 1, 2]))]
    text = " ".join([_say(rng, "{opening}"), *parts, *extras, rng.choice(["", "."])])
    return _roughen(rng, text), Claims(wanted, table, motion)


def _relate(rng: Random, phrases: list[dict[str, str]], places: list[str]) -> list[str]:
    first, second = (_say(rng, "{thing}", **phrase) for phrase in phrases)
    if "middle" in places or rng.random() < 0.5:
        return [_say(rng, "{placed}", **phrases[0]), _say(rng, "{and} {placed}", **phrases[1])]
    if places[0] == PLACES[0] and rng.random() < 0.5:  # named from left to right
        return [first, _say(rng, "{beside} ") + second]
    if rng.random() < 0.6:
        return [first + _say(rng, f" {{verb}} {{at}} {places[0]} of ") + second]
    return [first, _say(rng, "{and} ") + second + _say(rng, f" to its {places[1]}| {{at}} {places[1]} of it")]


def describe_nothing(rng: Random) -> tuple[str, Claims]:
    """What the unguided branch reads: nothing, or a list of flaws."""
    return " , ".join(_say(rng, "{flaw}") for _ in range(rng.choice([0, 0, 0, 1, 2, 4]))), Claims({})


def add_metadata(rng: Random, text: str, *, video: bool) -> str:
    """The sentences that some recipes append. Negative prompts get them plain or negated."""
    sentences = METADATA[video + 2 * (rng.random() < 0.2)].format(size="128x128")
    return f"{text.rstrip('. ')}. {sentences}".lstrip(". ")


def _roughen(rng: Random, text: str) -> str:
    """Drop small words and add unknown ones, which the tokenizer spells in bytes."""
    words = [word for word in text.split() if word not in ("a", "the", "on", "is", ",", "and") or rng.random() > 0.08]
    for _ in range(rng.choice([0, 0, 0, 1, 1, 2, 3])):
        unknown = "".join(rng.choices(ascii_lowercase, k=rng.randint(2, 9)))
        stray = rng.choice([unknown, unknown, rng.choice(",.:;-()!?\"'{}"), _say(rng, "{verb}|{look}|{a}|{there}|of")])
        words.insert(rng.randint(0, len(words)), stray)
    return " ".join(words)
