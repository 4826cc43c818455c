"""The hybrid manager alone. A state is stood in for by the salt and the tokens that it has read."""

from random import Random

import pytest
import torch

from omni_pipelines.kv.hybrid import HybridManager
from omni_pipelines.kv.manager import BlockTable
from omni_pipelines.kv.state_pool import StatePool, StateShape
from omni_pipelines.kv.storage import PagePool, PageShape
from omni_pipelines.kv.tree import Place
from tests.helpers.audit import audit

PAGE = 4


class World(HybridManager):
    def __init__(self, *capacities, num_slots=3, **options):
        super().__init__(capacities, PAGE, self.copy_page, num_slots=num_slots, pages_per_state=2, **options)
        self.memory, self.states, self.tokens = {}, {}, {}

    def copy_page(self, source, target):
        self.memory[target] = dict(self.memory.get(source, {}))

    def save_state(self, slot, pages):
        for index, page in enumerate(pages):
            self.memory[Place(0, page)] = {"part": index, "state": self.states[slot]}

    def load_state(self, slot, pages):
        parts = [self.memory[Place(0, page)] for page in pages]
        assert [part["part"] for part in parts] == [0, 1] and parts[0]["state"] == parts[1]["state"]
        self.states[slot] = parts[0]["state"]

    def run(self, block_table, tokens, boundaries=()):
        """Start or go on, check what the cache claims to have, and compute the rest. Returns how much it had."""
        if block_table.running:
            if not self.reserve(block_table, len(tokens)):
                return None
        elif self.start(block_table, tokens[:-1], len(tokens)):
            self.plan_snapshots(block_table, tokens[:-1], boundaries)
        else:
            return None
        self.tokens[block_table], known = tokens, block_table.length
        for end in [*block_table.snapshot_points, len(tokens)]:
            self.forward(block_table, tokens[:end])
            self.commit(block_table, tokens, end)
        return known

    def forward(self, block_table, tokens):
        salt, known = block_table.salt, block_table.length
        assert not known or self.states[block_table.slot] == (salt, tokens[:known])
        self.states[block_table.slot] = (salt, tokens)
        for at in range(len(tokens)):
            page = self.memory.setdefault(Place(0, block_table.pages[at // PAGE]), {})
            assert at >= known or page[at % PAGE] == (salt, tokens[: at + 1])
            page[at % PAGE] = (salt, tokens[: at + 1])

    def end(self, block_table, **options):
        if block_table.running:
            self.commit(block_table, self.tokens[block_table], block_table.length, last=True)
        self.release(block_table, **options)
        del self.tokens[block_table]

    def once(self, text, *boundaries, **options):
        known = self.run(block_table := BlockTable(**options), list(text.encode()), boundaries)
        self.end(block_table)
        audit(self, self.tokens)
        return known


@pytest.mark.parametrize("capacities", [(12,), (12, 4), (9, 2, 7), (16, 0, 40)])
@pytest.mark.parametrize("seed", range(8))
def test_states_and_pages_always_add_up_and_hold_what_they_claim(capacities, seed):
    rng = Random(seed)
    world = World(*capacities, partial_reuse=seed % 4 > 0, max_snapshots=2 if seed % 3 == 0 else None)
    for _ in range(400):
        block_table, action = rng.choice([*world.tokens, None]), rng.random()
        if block_table is None:
            tokens = rng.choices([0, 1], [9, 1], k=rng.randint(1, 18))
            block_table = BlockTable(rng.choice([None, None, "salt"]), rng.choice([10, 35, 35, 90]))
            world.run(block_table, tokens, rng.sample(range(18), 3))
        elif action < 0.4:
            world.run(block_table, world.tokens[block_table] + rng.choices([0, 1], k=rng.randint(1, 3)))
        elif action < 0.65 and block_table.running:
            world.suspend(block_table)
        else:
            world.end(block_table, forget=action > 0.95)
        audit(world, world.tokens)
    assert world.stats.reused_tokens and world.stats.dropped


def test_a_prefix_is_reused_up_to_its_nearest_snapshot_and_under_its_salt():
    for options, expected in [({}, [10, 5]), ({"partial_reuse": False}, [8, 4]), ({"reuse": False}, [0, 0])]:
        world = World(40, **options)
        world.once("abcdefghijkl", 5, 10)
        assert [world.once("abcdefghijXY"), world.once("abcdefgXY")] == expected
        assert world.once("abcdefghijXY", salt="other") == 0


def test_a_prompt_that_ends_at_a_snapshot_starts_from_the_one_before():
    world = World(40)
    world.once("abcdefghijkl", 5, 10)
    assert world.once("abcdefghij") == 5


def test_snapshots_lie_a_page_apart():
    world = World(40)
    world.once("abcdefghijkl", 3, 5, 8, 9)
    assert world.stats.snapshots == 2
    assert [world.once(text) for text in ("abcX", "abcdefghX", "abcdefghiX")] == [0, 5, 9]


def test_a_branch_gets_a_snapshot_and_a_mere_continuation_does_not():
    world = World(40)
    assert [world.once(text) for text in ("abcdef", "abcdefghi", "abcdefgXY", "abcdefgZ")] == [0, 0, 0, 7]
    assert world.stats.snapshots == 1


def test_a_snapshot_moves_down_the_tiers_and_back_unless_its_priority_is_too_low():
    for priority, expected in [(35, 5), (10, 0)]:
        world = World(5, 2, 20)
        world.once("abcdef", 5, priority=priority)
        world.once("x" * 20)
        assert world.once("abcdef") == expected


def test_at_the_limit_the_snapshot_of_the_lowest_priority_goes_then_the_least_recently_used():
    world = World(40, max_snapshots=3)
    world.once("aaaaa", 4, priority=90), world.once("bbbbb", 4), world.once("ccccc", 4), world.once("bbbbb")
    world.once("ddddd", 4), world.once("eeeee", 4, priority=10)
    assert [world.find_snapshot(None, [letter] * 4).length for letter in b"abcde"] == [4, 4, 0, 4, 0]


def test_a_snapshot_never_takes_a_suspended_sequences_pages():
    world = World(6)
    world.run(suspended := BlockTable(), [1] * 8)
    world.suspend(suspended)
    world.once("abcdef", 5)
    assert world.stats.snapshots == 0 and world.run(suspended, [1] * 9) == 8


def test_a_sequence_that_has_lost_a_page_goes_back_to_a_snapshot():
    world = World(20)
    world.run(block_table := BlockTable(), list(range(14)), [5])
    world.suspend(block_table)
    world._drop(block_table.blocks[-1])
    assert world.run(block_table, list(range(15))) == 5


def test_a_sequence_waits_for_a_slot():
    world = World(20, num_slots=1)
    world.run(first := BlockTable(), [1, 2])
    assert world.run(second := BlockTable(), [3]) is None
    world.end(first)
    assert world.run(second, [3]) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_state_passes_through_pages_of_any_dtype_bit_for_bit(dtype):
    cpu, page = torch.device("cpu"), PageShape(2, 2, 4, 1, 6, dtype)
    pool, states = PagePool(page, 99, cpu), StatePool(StateShape(3, (3, 5), (2, 7, 9), dtype), 9, cpu)
    states.ensure(2)
    for tensor in states.tensors:
        tensor.view(torch.uint8).random_(256)  # Some of these bits are NaNs.
    expected = [tensor[1].view(torch.uint8).clone() for tensor in states.tensors]
    pages = Random(0).sample(range(99), states.shape.pages(page))
    states.save(pool, 1, pages)
    states.load(pool, 8, pages)
    for slot in (1, 8):
        assert all(map(torch.equal, (tensor[slot].view(torch.uint8) for tensor in states.tensors), expected))
