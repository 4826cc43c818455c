"""Stepping, forking and saving worlds, and what becomes of their pages."""

import copy
import io
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import numpy as np
import pytest
import torch

from omni_pipelines import ArgumentError, Cosmos3WorldPipeline, LimitError, UnsafeContentError, read_metadata
from omni_pipelines.cosmos3.worlds.chunk import Chunk, ChunkInputs
from omni_pipelines.diffusion.engine import Engine
from omni_pipelines.kv import frame_store
from omni_pipelines.media.read import read_video
from tests.helpers.adapters import random_adapter
from tests.helpers.checkpoints import assert_close, assert_differs, load
from tests.helpers.graphs import record_graphs_on_the_cpu
from tests.helpers.interrupts import ctrl_c_at
from tests.helpers.serving import until
from tests.helpers.worlds import SCENE, SIZE, audit, random_frames, random_rows, stores_of

PIXELS, LATENTS = SCENE | {"output_type": "pt"}, SCENE | {"output_type": "latent"}
ROWS = random_rows(40)


@pytest.fixture
def sim(folder_of):
    return load(folder_of("bimanual"), Cosmos3WorldPipeline)


def rows_of_passes(sim):
    """A list that gets the number of worlds in each forward pass."""
    counts = []
    sim.transformer.register_forward_pre_hook(lambda _, arguments: counts.append(len(arguments[0])))
    return counts


def test_stepping_equals_the_rollout(sim):
    expected = sim(**PIXELS, actions=ROWS).frames[0]
    with sim.start(**PIXELS) as world:
        assert_close(world.frame, expected[0], 1e-2)
        assert torch.equal(torch.cat([world.step(rows) for rows in ROWS.split(8)]), expected[1:])
        assert (world.num_frames, world.action_shape, world.fps, world.height, world.width) == (41, (8, 59), 30, 32, 64)
        assert_close(world.frame, expected[-1], 1e-2)
    with pytest.raises(ValueError, match="closed"):
        world.step(ROWS[:8])


def test_stepping_a_control_equals_the_rollout(ours):
    sim, control = ours("sim-transfer", Cosmos3WorldPipeline), random_frames(21)
    common = {"prompt": "a", "seed": 1, "output_type": "pt", **SIZE}
    expected = sim(**common, controls={"depth": control}).frames[0]
    with sim.start(**common, controls={"depth": control[0]}, num_frames=21) as world:
        with world.fork() as other:
            other.step(random_frames(4, seed=1))
        with pytest.raises(ArgumentError, match="next 4 frames"):
            world.step(control[1:6])
        assert torch.equal(torch.cat([world.step(control[at : at + 4]) for at in range(1, 21, 4)]), expected[1:])


def test_a_fork_copies_nothing_and_equals_a_replay(sim):
    world = sim.start(**PIXELS)
    for rows in ROWS[:24].split(8):
        world.step(rows)
    pages = audit(sim, [world])
    fork = copy.deepcopy(world)
    assert audit(sim, [world, fork]) == pages and fork._state is world._state

    other_rows = random_rows(16, seed=1)
    own = torch.cat([world.step(rows) for rows in ROWS[24:].split(8)])
    world.close()
    forked = torch.cat([fork.step(rows) for rows in other_rows.split(8)])
    assert torch.equal(own, sim(**PIXELS, actions=ROWS).frames[0, 25:])
    assert torch.equal(forked, sim(**PIXELS, actions=torch.cat([ROWS[:24], other_rows])).frames[0, 25:])
    assert_differs(own, forked)


def test_worlds_that_step_together_share_passes_and_equal_each_alone(sim):
    worlds = [sim.start(**PIXELS), sim.start(**PIXELS | {"prompt": "another prompt " * 5, "fps": 12, "seed": 9})]
    for rows in ROWS[:24].split(8):
        worlds[1].step(rows)
    worlds += [worlds[1].fork(), sim.start(**PIXELS | {"width": 32})]
    actions = ROWS[:32].view(4, 8, 59)
    alone = [world.fork().step(rows) for world, rows in zip(worlds, actions, strict=True)]
    passes = rows_of_passes(sim)
    for actual, expected in zip(sim.step(worlds, actions), alone, strict=True):
        assert_close(actual, expected)
    assert sorted(passes) == [1] * 5 + [3] * 5  # Only the world of another size has passes of its own.


def test_a_world_joins_the_passes_of_a_running_call(sim):
    world, engine, kinds, stepping = sim.start(**LATENTS), Engine.of(sim.transformer), [], []
    expected = sim(**LATENTS, actions=ROWS[:16]).frames, world.fork().step(ROWS[16:24])

    def line_up(_, arguments):
        kinds.append(sorted(branch.window.is_clean for branch in arguments[0] if branch.window))
        if kinds[-1] == [False] and not stepping:
            stepping.append(pool.submit(world.step, ROWS[16:24]))
            until(lambda: engine._lock._queued)
        elif kinds[-2:] == [[False], [False]] and kinds.count([False]) == 2:
            until(lambda: sum(account.is_queued for account in engine.scheduler.accounts.copy().values()) == 2)

    sim.transformer.register_forward_pre_hook(line_up)
    with ThreadPoolExecutor(1) as pool:
        assert_close(sim(**LATENTS, actions=ROWS[:16]).frames, expected[0])
    assert_close(stepping[0].result(), expected[1])
    assert [False, False] in kinds


def test_clean_frames_and_noisy_ones_can_share_a_pass(sim, monkeypatch):

    def is_clean(states):
        return any(state.main.window.is_clean for state in states)

    world, other = sim.start(**LATENTS), sim.start(**LATENTS | {"seed": 8})
    expected = sim(**LATENTS, actions=ROWS[:16]).frames[0, :, 3:]
    denoise, rollout = Engine.denoise, other._state.rollout
    inputs = ChunkInputs(2, other._read_drive(ROWS[:8], None, None))
    chunk = Chunk(rollout.scene, rollout.history, 1, inputs)
    noisy = chunk.denoising()
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "denoise", lambda self, *own: denoise(self, *own, *[noisy] * is_clean(own)))
        world.step(ROWS[:8])
    assert noisy.stats.steps_shared == 1
    assert_close(noisy.target.latents[0], other.step(ROWS[:8]))
    assert_close(world.step(ROWS[8:16]), expected)


def test_a_fault_in_one_worlds_clean_pass_moves_no_world(sim):
    worlds = [sim.start(**PIXELS), sim.start(**PIXELS | {"prompt": "a longer prompt"})]
    expected = [world.fork().step(ROWS[:8]) for world in worlds]
    pages, faulty = audit(sim, worlds), worlds[1]._state.rollout.scene.text.numbers

    def fail(_, arguments):
        if any(branch.window.is_clean and branch.window.text_pages == faulty for branch in arguments[0]):
            raise torch.OutOfMemoryError

    with sim.transformer.register_forward_pre_hook(fail), suppress(torch.OutOfMemoryError):
        sim.step(worlds, [ROWS[8:16]] * 2)
    assert audit(sim, worlds) == pages and [world.num_frames for world in worlds] == [1, 1]
    assert all(torch.equal(world.step(ROWS[:8]), own) for world, own in zip(worlds, expected, strict=True))


def test_threads_step_their_own_worlds_while_the_pool_grows(sim):
    def play(seed):
        with sim.start(**LATENTS | {"seed": seed, "image": None}) as world:
            return torch.cat([world.step(rows) for rows in ROWS.split(8)], 1)

    with ThreadPoolExecutor(4) as pool:
        for seed, actual in enumerate(list(pool.map(play, range(4)))):
            assert_close(actual, play(seed))


def test_the_last_layer_of_a_clean_pass_computes_only_k_and_v(sim):
    world, calls = sim.start(**LATENTS), []
    attention = sim.transformer.gen_layers[-1].self_attn
    for name in ("q_proj", "k_proj", "o_proj"):
        getattr(attention, name).register_forward_hook(lambda *_, name=name: calls.append(name))
    world.step(ROWS[:8])
    assert [calls.count(name) for name in ("q_proj", "k_proj", "o_proj")] == [4, 5, 4]


def test_memory_is_flat_and_discarded_futures_leave_nothing_behind(sim):
    world, sizes = sim.start(**SCENE), []
    for _ in range(8):
        futures = [world.fork(), world.fork()]
        sim.step(futures, [ROWS[:8], ROWS[8:16]])
        world = futures[0]
        del futures
        sizes.append((audit(sim, [world]), stores_of(sim)[0].pool.layers[0].shape))
    assert len(set(sizes[2:])) == 1
    on_disk = os.fstat(world._state.recording.file._file.fileno()).st_size
    assert on_disk == (world.num_frames + 8) * 32 * 64 * 3
    del world
    assert not stores_of(sim)


def test_a_world_saves_the_frames_that_it_shares_and_its_own(sim, tmp_path):
    world = sim.start(**SCENE)
    world.step(ROWS[:8])
    fork = world.fork()
    world.step(ROWS[16:24])
    world.close()
    fork.step(ROWS[8:16])
    fork.save(tmp_path / "fork.mp4")
    sim(**SCENE, actions=ROWS[:16]).save(tmp_path / "replay.mp4")
    saved, replayed = (torch.stack(read_video(tmp_path / name).first(99)) for name in ("fork.mp4", "replay.mp4"))
    assert len(saved) == 17 and torch.equal(saved, replayed)
    assert read_metadata(tmp_path / "fork.mp4")["settings"]["seed"] == 3
    fork.save(buffer := io.BytesIO(), format="gif")
    assert buffer.getvalue().startswith(b"GIF")
    with pytest.raises(ValueError, match="only latents"):
        sim.start(**LATENTS).save(tmp_path / "latents.mp4")


def test_reset_goes_back_to_the_first_frame(sim):
    world = sim.start(**LATENTS | {"seed": None})
    first = world.step(ROWS[:8])
    world.reset()
    assert world.num_frames == 1 and torch.equal(world.step(ROWS[:8]), first)
    world.reset(seed=3)
    assert torch.equal(world.step(ROWS[:8]), sim.start(**LATENTS).step(ROWS[:8]))
    with pytest.raises(ArgumentError, match="`seed`"):
        world.reset(seed="three")


def test_standing_still_is_the_identity_pose_raw_or_normalized(sim):
    raw, ready = (sim.start(**LATENTS, domain_name="camera_pose", normalized=flag) for flag in (False, True))
    assert raw.still_action[:9].tolist() == [0, 0, 0, 1, 0, 0, 0, 1, 0]
    expected = sim(**LATENTS, domain_name="camera_pose", num_frames=9).frames[0, :, 1:]
    for world in (raw, ready):
        assert_close(world.step(np.tile(world.still_action, (8, 1))), expected)


class Checker:
    refuses_in = 0  # calls from now

    def check_text_safety(self, prompt):
        return "bleeding" not in prompt

    def check_video_safety(self, frames):
        self.refuses_in -= 1
        return None if self.refuses_in == 0 else np.full_like(frames, 7)


def test_the_safety_checker_sees_every_frame_and_a_refusal_moves_no_world(folder_of, tmp_path):
    sim = load(folder_of("bimanual"), Cosmos3WorldPipeline, safety_checker=Checker())
    with pytest.raises(UnsafeContentError):
        sim.start(**SCENE | {"prompt": "bleeding"})
    worlds = [sim.start(**SCENE), sim.start(**SCENE)]
    frames = [worlds[0].frame, *worlds[0].step(ROWS[:8]), worlds[0].frame, *sim(**SCENE, actions=ROWS[:8]).frames[0]]
    assert (np.stack(frames) == 7).all()
    sim.safety_checker.refuses_in = 2
    with pytest.raises(UnsafeContentError):
        sim.step(worlds, [ROWS[:8]] * 2)
    assert [world.num_frames for world in worlds] == [9, 1]


def test_wrong_input_moves_no_world(sim, ours):
    worlds, good = [sim.start(**LATENTS), sim.start(**LATENTS)], ROWS[:8]
    for actions, message in [
        ([good, ROWS[:7]], "8 rows"),
        ([good, good * torch.nan], "finite"),
        ([good], "each of the 2"),
        ("ab", "each of the 2"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            sim.step(worlds, actions)
    with pytest.raises(ArgumentError, match="twice"):
        sim.step(worlds[:1] * 2, [good] * 2)
    with pytest.raises(ArgumentError, match="another model"):
        ours("bimanual", Cosmos3WorldPipeline).step(worlds, [good] * 2)
    with pytest.raises(ArgumentError, match="one `prompt`"):
        sim.start(["a", "b"], **SIZE)
    assert [world.num_frames for world in worlds] == [1, 1]


def test_a_world_that_was_moved_during_its_step_keeps_that_move(sim):
    world = sim.start(**SCENE)

    class Meddler(Checker):
        def check_video_safety(self, frames):
            sim.safety_checker = None
            world.step(ROWS[8:16])
            return frames

    sim.safety_checker = Meddler()
    with pytest.raises(RuntimeError, match="Another thread"):
        world.step(ROWS[:8])
    assert world.num_frames == 9


def test_kv_from_other_weights_is_never_mixed_in(sim):
    world = sim.start(**LATENTS)
    expected = world.fork().step(ROWS[:8])
    sim.load_lora_weights(random_adapter(0), "style")
    with pytest.raises(RuntimeError, match="reset"):
        world.step(ROWS[:8])
    plain, adapted = sim.start(**LATENTS, lora={}), sim.start(**LATENTS, lora={"style": 1.0})
    without, with_adapter = sim.step([plain, adapted], [ROWS[:8]] * 2)
    assert_close(without, expected)
    assert_differs(with_adapter, expected)

    sim.fuse_lora()
    sim.unload_lora_weights()
    with pytest.raises(RuntimeError, match="reset"):
        world.step(ROWS[:8])
    world.reset()
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(RuntimeError, match="autocast"):
        world.step(ROWS[:8])
    assert_close(world.step(ROWS[:8]), with_adapter)


def test_worlds_frames_and_pages_have_limits(sim, monkeypatch):
    world = sim.start(**LATENTS)
    with monkeypatch.context() as patch, pytest.raises(LimitError, match="open worlds"):
        patch.setenv("OMNI_MAX_WORLDS", "1")
        world.fork()
    with monkeypatch.context() as patch, pytest.raises(LimitError, match="frames in a world"):
        patch.setenv("OMNI_MAX_WORLD_FRAMES", "8")
        world.step(ROWS[:8])

    needed, page_bytes = audit(sim, [world]), stores_of(sim)[0].pool.shape.nbytes
    world.close()
    monkeypatch.setattr(frame_store, "free_bytes", lambda _: (needed + 3.5) * page_bytes / 0.6)
    world = sim.start(**LATENTS)
    with pytest.raises(MemoryError, match="Close some worlds"):
        sim.step([world, world.fork()], [ROWS[:8]] * 2)
    world.step(ROWS[:8])


@pytest.mark.parametrize("options", [{"low_memory": True}, {"quantize": "int8-dynamic"}, {"dtype": torch.bfloat16}])
def test_other_ways_to_load_give_about_the_same(sim, folder_of, options):
    other = load(folder_of("bimanual"), Cosmos3WorldPipeline, **options)
    assert_close(other(**LATENTS, actions=ROWS).frames, sim(**LATENTS, actions=ROWS).frames, 0.05)


def test_a_world_runs_under_autocast_and_inference_mode(sim):
    expected = sim.start(**PIXELS).step(ROWS[:8])
    with torch.inference_mode():
        world = sim.start(**PIXELS)
    assert torch.equal(world.step(ROWS[:8]), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(sim.start(**PIXELS).step(ROWS[:8]), expected, 0.05)


def test_a_full_window_replays_its_graphs_wherever_it_has_slid(sim, monkeypatch):
    rows = random_rows(64)
    expected = sim(**LATENTS, actions=rows).frames[0, :, 1:]
    log = record_graphs_on_the_cpu(monkeypatch)
    sim.enable_cuda_graphs()
    world = sim.start(**LATENTS)
    chunks = [world.step(own) for own in rows[:40].split(8)]
    log.clear()
    chunks += [world.step(own) for own in rows[40:].split(8)]
    assert log == ["replay"] * 15
    assert_close(torch.cat(chunks, 1), expected)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # A closing generator may get Ctrl-C.
def test_the_pages_are_in_order_after_a_thousand_random_operations(sim):
    """At the end, each world that is left goes on as a replay of its own actions does."""
    random, arguments = Random(0), LATENTS | {"image": None, "num_inference_steps": 2, "window_frames": 3}
    pasts, interrupted = {}, 0  # for each open world, its width and its rows so far

    def operate(kind):
        chosen = random.sample(list(pasts), min(len(pasts), random.randint(1, 3)))
        if not chosen or kind == "start":
            width = random.choice([32, 64])
            pasts[sim.start(**arguments | {"width": width})] = (width, [])
        elif kind == "fork":
            pasts[chosen[0].fork()] = pasts[chosen[0]]
        elif kind == "close":
            chosen[0].close()
            del pasts[chosen[0]]
        elif kind == "forget":
            del pasts[chosen[0]]
        else:
            actions = [random_rows(seed=random.randrange(99)) for _ in chosen]
            stop = random.randint(1, 700) if kind == "interrupt" else 0
            files = ["omni_pipelines/", "omni_models/cosmos3/"]
            with suppress(KeyboardInterrupt), ctrl_c_at(stop, files, can_be_held_back=True):
                sim.step(chosen, actions)
                for world, rows in zip(chosen, actions, strict=True):
                    pasts[world] = (pasts[world][0], [*pasts[world][1], rows])
                return False
            return True
        return False

    for _ in range(1000):
        kinds = ["start", "fork", "fork", "step", "step", "interrupt", "close", "forget"]
        interrupted += operate("close" if len(pasts) > 6 else random.choice(kinds))
        audit(sim, pasts)
        assert all(world.num_frames == 1 + 8 * len(rows) for world, (_, rows) in pasts.items())
    assert interrupted > 50 and pasts
    for world, (width, rows) in pasts.items():
        replayed = sim(**arguments | {"width": width}, actions=torch.cat([*rows, ROWS[:8]])).frames[0, :, -2:]
        assert_close(world.step(ROWS[:8]), replayed)
