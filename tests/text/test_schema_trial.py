"""No schema ends or hangs the process. `FUZZ_ROUNDS` sets how many random ones are tried."""

import json
import os
import random
from contextlib import suppress

import jsonschema
import pytest

from omni_pipelines import TextPipeline

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100))
LINKS = {  # Each takes the reference to the next link.
    "bare": lambda ref: {"$ref": ref},
    "allOf": lambda ref: {"allOf": [{"$ref": ref}]},
    "anyOf": lambda ref: {"anyOf": [{"$ref": ref}]},
    "items": lambda ref: {"items": {"$ref": ref}},
}


@pytest.fixture(scope="module")
def llm(llm_folder):
    return TextPipeline.from_pretrained(llm_folder("qwen3", num_hidden_layers=1))


def chain(length, link=LINKS["bare"], last=None):
    """Its links lie under a key that is no keyword."""
    links = [link(f"#/x/{index + 1}") for index in range(length)]
    return {"$ref": "#/x/0", "x": [*links, last or {"const": 5}]}


def by_name(length, keyword, prefix):
    links = {str(n): {keyword: f"n{n}", "$ref": f"{prefix}n{n + 1}"} for n in range(length)}
    return {"$id": "urn-like:/root", "$ref": f"{prefix}n0", "$defs": links | {"end": {keyword: f"n{length}"}}}


def doubling(ref):
    copy = {"type": "array", "$ref": ref}
    return {"type": "array", "prefixItems": [copy, copy]}


TOO_MUCH = {
    **{name: chain(2000, link) for name, link in LINKS.items()},
    "cycle": chain(3000, last={"$ref": "#"}),
    "anchors": by_name(1800, "$anchor", "#"),
    "ids": by_name(1800, "$id", ""),
    "properties": {"properties": {str(n): {} for n in range(7000)}},
    "required": {"required": list(map(str, range(9000)))},
    "copies": chain(40, doubling, {"type": "array"}),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_a_schema_that_would_end_the_compiler_is_refused(llm, name):
    with pytest.raises(ValueError, match="once its references are followed"):
        llm("a", json_schema=TOO_MUCH[name])


@pytest.mark.parametrize("key", ["pattern", "patternProperties", "x-guidance"])
def test_a_long_regex_is_refused(llm, key):
    regex = "b?" * 9000
    value = {"pattern": regex, "patternProperties": {regex: {}}, "x-guidance": {"item_separator": regex}}[key]
    with pytest.raises(ValueError, match="characters of patterns"):
        llm("a", json_schema={key: value})


@pytest.mark.parametrize("schema", [{"$ref": "#"}, {"type": "array", "minItems": 1, "items": {"$ref": "#"}}])
def test_a_schema_that_no_answer_can_finish_is_an_error(llm, schema):
    with pytest.raises(ValueError, match="`json_schema`"):
        llm("a", json_schema=schema)


def test_long_and_recursive_schemas_still_work(llm):
    assert llm("a", json_schema=chain(40)).texts == ["5"]
    wide = {"type": "object", "properties": {str(n): {} for n in range(500)}, "additionalProperties": False}
    assert llm("a", json_schema=wide, max_new_tokens=2).texts[0].startswith("{")
    nested = {"anyOf": [{"const": 5}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}]}
    for text in llm(["a"] * 4, json_schema=nested, temperature=1, seed=0).texts:
        jsonschema.validate(json.loads(text), nested)


def random_schema(rng, depth=0):
    def inner():
        return random_schema(rng, depth + 1) if depth < 3 else rng.choice([True, False, {}])

    def several():
        return [inner() for _ in range(rng.randrange(3))]

    def number():
        return rng.choice([0, 1, 2, 7, 1000, 10**6, 2**32, 2**63, 10**30, -1, 0.1, 1e-300, 1e300])

    def regex():
        atoms = ["a", "a?", ".*", "(a|ab)*", "(a*)*", "[^a]", r"\p{L}", "(.{0,99}){99}", "(", "(?=a)", "é", "^", "$"]
        return "".join(rng.choices(atoms, k=rng.randrange(1, 4))) * rng.choice([1, 1, 1, 20, 400])

    counts = ["minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"]
    makers = {
        "type": lambda: rng.choice(["object", "array", "string", "integer", "number", ["null", "array"]]),
        "$ref": lambda: rng.choice(["#", "#/$defs/a", "#/%24defs/b", "#/items", "#/anyOf/0", "", "#a"]),
        "const": lambda: rng.choice([None, "é\n", [[]], {"a": 1}, number()]),
        "pattern": regex,
        "format": lambda: rng.choice(["date-time", "email", "ipv6"]),
        "required": lambda: rng.sample("abc", 2),
        "properties": lambda: dict(zip("abc", several(), strict=False)),
        "patternProperties": lambda: {regex(): inner()},
        **dict.fromkeys(["items", "additionalProperties"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several),
        **dict.fromkeys([*counts, "minimum", "exclusiveMaximum", "multipleOf"], number),
    }
    return {key: makers[key]() for key in rng.sample(sorted(makers), rng.randrange(1, 4))}


def test_random_schemas_give_an_answer_or_a_value_error(llm):
    answered = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        schema = random_schema(rng) | {"$defs": {"a": random_schema(rng), "b": random_schema(rng)}}
        if rng.random() < 0.1:
            schema |= chain(rng.choice([3, 60, 300, 2000]), rng.choice(list(LINKS.values())), random_schema(rng))
        with suppress(ValueError):
            output = llm([1], json_schema=schema, temperature=1, seed=seed, max_new_tokens=6)
            answered += 1
            assert output.finish_reasons == ["length"] or is_json(output.texts[0]), schema
    assert answered > ROUNDS // 4


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
