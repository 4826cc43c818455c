"""Scores `mini-text` on prompts that it was not trained on: `python -m mini.evaluate_text`."""

from collections.abc import Iterator
from itertools import islice
from random import Random
from typing import Any

import tyro

from mini.descriptions import is_held_out, keeps, random_prompt
from mini.evaluate import held_out
from mini.phrasing import Claims
from mini.scenes import random_scene
from mini.scorer import shows
from omni_pipelines import Cosmos3ImagePipeline, TextPipeline


def held_out_prompts() -> Iterator[tuple[str, Claims]]:
    rng, seen = Random("held out text"), set()
    while True:
        prompt, claims = random_prompt(rng)
        if is_held_out(prompt) and prompt not in seen:
            seen.add(prompt)
            yield prompt, claims


def score(llm: TextPipeline, cases: list[tuple[str, Claims]], **settings: Any) -> tuple[int, float]:
    """How many descriptions keep their prompt's attributes, and tokens per forward pass, commits included."""
    output = llm([[{"role": "user", "content": prompt}] for prompt, _ in cases], max_new_tokens=96, **settings)
    kept = sum(keeps(text, claims) for text, (_, claims) in zip(output.texts, cases, strict=True))
    return kept, sum(map(len, output.token_ids)) / sum(output.passes)


def followed(llm: TextPipeline, count: int) -> int:
    """Of so many short prompts, how many `mini` draws right from their descriptions."""
    pipe, rng = Cosmos3ImagePipeline.from_pretrained("mini"), Random("followed")
    pipe.set_progress_bar_config(disable=True)
    scenes = [random_scene(rng, 1 + n % 2) for n in range(count)]
    things = (
        [f"a {s.colour} {s.shape} {'in' if s.place == 'middle' else 'on'} the {s.place}" for s in scene.solids]
        for scene in scenes
    )
    return sum(
        map(
            shows,
            pipe([" and ".join(parts) for parts in things], upsample=llm, seed=0, output_type="pt").images,
            scenes,
        )
    )


def main(model: str = "mini-text", count: int = 400) -> None:
    llm, cases = TextPipeline.from_pretrained(model), list(islice(held_out_prompts(), count))
    routes: list[dict[str, Any]] = [{}, {"use_block_cache": True}, {"decoding_strategy": "multi_bd"}, {"threshold": 1}]
    for settings in routes:
        print(
            "{}: {} of {count} kept, {:.2f} tokens per forward".format(
                settings or "default", *score(llm, cases, **settings), count=count
            )
        )
    for solids in (1, 2):
        foreign = [
            (text, Claims({s.place: (s.colour, s.shape) for s in scene.solids}))
            for text, scene in held_out(100, solids)
        ]
        print(f"phrasings from outside its grammar, {solids} solid(s): {score(llm, foreign)[0]} of 100 kept")
    print(f"mini follows {followed(llm, 50)} of 50 descriptions")


if __name__ == "__main__":
    tyro.cli(main)
