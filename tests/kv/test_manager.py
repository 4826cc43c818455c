"""The manager alone. A page's content is stood in for by the salt and the tokens that each slot depends on."""

from random import Random

import pytest

from omni_pipelines.kv.manager import BlockTable, PagedManager
from omni_pipelines.kv.tree import Place, tagged
from tests.helpers.audit import audit

PAGE = 4


class World:
    def __init__(self, *capacities, **options):
        self.memory, self.tokens = {}, {}
        self.manager = PagedManager(capacities, PAGE, self.copy, **options)

    def copy(self, source, target):
        self.memory[target] = dict(self.memory.get(source, {}))

    def run(self, block_table, tokens):
        """Start or go on, check what the cache claims to have, and compute the rest. Returns how much it had."""
        manager = self.manager
        if not (
            manager.reserve(block_table, len(tokens))
            if block_table.running
            else manager.start(block_table, tokens[:-1], len(tokens))
        ):
            return None
        self.tokens[block_table], known = tokens, block_table.length
        for at in range(len(tokens)):
            page = self.memory.setdefault(Place(0, block_table.pages[at // PAGE]), {})
            if at < known:
                assert page[at % PAGE] == (block_table.salt, tokens[: at + 1])
            page[at % PAGE] = (block_table.salt, tokens[: at + 1])
        manager.commit(block_table, tokens, len(tokens))
        return known

    def end(self, block_table, **options):
        if block_table.running:
            self.manager.commit(block_table, self.tokens[block_table], block_table.length, last=True)
        self.manager.release(block_table, **options)
        del self.tokens[block_table]

    def once(self, tokens, **options):
        known = self.run(block_table := BlockTable(**options), list(tokens))
        self.end(block_table)
        return known


@pytest.mark.parametrize("capacities", [(8,), (8, 3), (6, 2, 5), (12, 0, 30)])
@pytest.mark.parametrize("seed", range(12))
def test_pages_always_add_up_and_hold_what_they_claim(capacities, seed):
    rng, world = Random(seed), World(*capacities, partial_reuse=seed % 4 > 0)
    for _ in range(400):
        block_table, action = rng.choice([*world.tokens, None]), rng.random()
        if block_table is None:
            tokens = rng.choices([0, 1], [6, 1], k=rng.randint(1, 18))
            world.run(BlockTable(rng.choice([None, None, "salt"]), rng.choice([10, 35, 35, 90])), tokens)
        elif action < 0.5:
            world.run(block_table, world.tokens[block_table] + rng.choices([0, 1], [6, 1], k=rng.randint(1, 3)))
        elif action < 0.75 and block_table.running:
            world.manager.suspend(block_table)
        else:
            world.end(block_table, forget=action > 0.95)
        audit(world.manager, world.tokens)
    stats = world.manager.stats
    assert stats.reused_tokens and stats.dropped and (stats.onboarded or len(capacities) == 1)


def test_whole_and_partial_reuse_and_the_salt():
    for options, expected in [({}, 6), ({"partial_reuse": False}, 4), ({"reuse": False}, 0)]:
        world = World(8, **options)
        world.once("abcdefg")
        assert (world.once("abcdefXY"), world.once("abcdefXY", salt="other")) == (expected, 0)


def test_low_priority_goes_first_then_the_least_recently_used():
    world = World(3)
    world.once("aaaa", priority=90), world.once("bbbb"), world.once("cccc")
    world.once("dddd")
    assert [world.manager.find(None, text)[1] for text in ("aaaa", "bbbb", "cccc", "dddd")] == [4, 0, 4, 4]


def test_blocks_move_down_and_back_unless_their_priority_is_too_low():
    world = World(2, 1, 4)
    world.once("aaaaaaaa"), world.once("bbbbbbbb", priority=10), world.once("cccccccc")
    assert (world.once("aaaaaaaa"), world.once("bbbbbbbb")) == (7, 0)


def test_a_tagged_token_is_shared_only_with_the_same_content():
    def chat_about(image):
        return [1, 2, 3, 4, 5, *(tagged(9, image) for _ in range(6)), 6, 7]

    world = World(40)
    reused = []
    for tokens in (chat_about(b"cat"), chat_about(b"dog"), chat_about(b"cat"), [1, 2, 3, 4, 5, *[9] * 6, 6, 7]):
        reused.append(world.run(block_table := BlockTable(), tokens))
        world.manager.commit(block_table, tokens, len(tokens), last=True)
        world.manager.release(block_table)
    assert reused == [0, 5, 12, 5]
    assert len({9, tagged(9, b""), tagged(9, b"\0"), tagged(8, b"\0")}) == 4
