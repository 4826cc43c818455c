"""The Play tab's worlds: what the arrows do to them, and when they are closed."""

import numpy as np
import pytest

from omni_pipelines import CameraPath, Cosmos3WorldPipeline, DemoLimits
from omni_pipelines.apps.demo.games import Games, NoGameError
from tests.helpers.checkpoints import quiet
from tests.helpers.serving import until

pytestmark = pytest.mark.filterwarnings("ignore:.*is not made for")


@pytest.fixture(scope="module")
def sim(folder_of):
    return quiet(Cosmos3WorldPipeline.from_pretrained(folder_of("bimanual")))


def games_of(sim, *visitors, **limits):
    games = Games(sim, DemoLimits(max_pixels=48 * 32, **limits))
    for visitor in visitors:
        games.start(visitor, "a kitchen", seed=1)
    return games


def test_the_arrows_drive_the_camera_and_a_rewind_takes_its_anchor_back_too(sim):
    with games_of(sim, "ann").playing("ann") as game:
        game.step(right=0, up=1)
        game.step(right=0, up=-1)
        game.rewind()
        frames = game.step(right=1, up=0)
    size, path = {"height": game.world.height, "width": game.world.width}, CameraPath()
    world = sim.start("a kitchen", seed=1, domain_name="camera_pose", **size)
    world.step(path.move(8, forward=0.5 * 8 / 30))
    assert np.array_equal(frames, world.step(path.move(8, turn=-8)))


def test_a_world_keeps_only_so_many_frames_and_steps_to_rewind(sim):
    with games_of(sim, "ann", max_rewind_steps=1, max_world_frames=17).playing("ann") as game:
        first = game.world
        for _ in range(2):
            game.step(0, 1)
        assert first.closed
        with pytest.raises(ValueError, match="17 frames"):
            game.step(0, 1)
        game.rewind()
        with pytest.raises(ValueError, match="as far as"):
            game.rewind()
        assert game.world.num_frames == 9


def test_a_visitor_has_one_world_and_leaving_makes_room_for_another(sim):
    games = games_of(sim, "ann", max_worlds=1)
    with games.playing("ann") as game:
        first = game.world
    with pytest.raises(ValueError, match="`seed`"):
        games.start("ann", "a kitchen", seed=-5)
    assert not first.closed
    games.start("ann", "a garden")
    second = game.world
    with pytest.raises(ValueError, match="Too many people"):
        games.start("bob", "a kitchen")
    games.leave("ann")
    games.start("bob", "a kitchen")
    assert first.closed and second.closed


def test_a_start_that_fails_holds_no_place(sim, monkeypatch):
    games = games_of(sim, max_worlds=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Cosmos3WorldPipeline, "start", lambda *_, **__: 1 / 0)
        games.start("ann", "a kitchen")
    games.start("bob", "a kitchen")


def test_an_idle_world_is_closed(sim):
    games = games_of(sim, "ann", world_idle_seconds=1)
    with games.playing("ann") as game:
        world = game.world
    until(lambda: world.closed, seconds=30)
    with pytest.raises(NoGameError, match="Press Start"), games.playing("ann"):
        pass
