"""A world as a Gymnasium environment."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from omni_pipelines import ArgumentError, Cosmos3WorldPipeline
from tests.helpers.checkpoints import quiet
from tests.helpers.media import read_clip

pytestmark = pytest.mark.filterwarnings("ignore:.*is not made for")
SMALL = {"height": 32, "width": 32, "num_inference_steps": 2}


def brightness(observation, action):
    return observation.mean()


@pytest.fixture(scope="module")
def sim(folder_of):
    return quiet(Cosmos3WorldPipeline.from_pretrained(folder_of("bimanual")))


@pytest.mark.filterwarnings("error", "ignore:.*(is not made for|not having a spec)")
def test_gymnasiums_own_checker_passes_it_without_a_warning(sim):
    with sim.as_gym_env("a kitchen", reward=brightness, **SMALL) as env:
        check_env(env)
    assert env.world.closed


def test_an_episode_is_the_worlds_own_steps(sim):
    options = SMALL | {"domain_name": "camera_pose"}
    env = sim.as_gym_env("a kitchen", reward=brightness, terminated=lambda _: False, max_steps=2, **options)
    first, info = env.reset(seed=5)
    world = sim.start("a kitchen", seed=info["seed"], normalized=True, **options)
    assert np.array_equal(first, world.frame)
    assert env.action_space.shape == (8, 9)
    for is_last in (False, True):
        action = env.action_space.sample()
        observation, reward, terminated, truncated, _ = env.step(action)
        assert np.array_equal(observation, world.step(np.pad(action, ((0, 0), (0, 50))))[-1])
        assert (reward, terminated, truncated) == (observation.mean(), False, is_last)
    assert not np.array_equal(env.reset()[0], first)


def test_its_world_keeps_its_frames_only_if_asked_to(sim, tmp_path):
    env = sim.as_gym_env("a kitchen", reward=brightness, **SMALL)
    with pytest.raises(ArgumentError, match="`record`"):
        env.world.save(tmp_path / "episode.mp4")
    env = sim.as_gym_env("a kitchen", reward=brightness, record=True, **SMALL)
    env.step(env.action_space.sample())
    assert len(read_clip(env.world.save(tmp_path / "episode.mp4")[0])) == 9


def test_wrong_arguments_and_actions_are_refused(sim, folder_of):
    with pytest.raises(ArgumentError, match="`reward`"):
        sim.as_gym_env("a kitchen", reward=1, **SMALL)
    with pytest.raises(ArgumentError, match=r"`seed`.*reset"):
        sim.as_gym_env("a kitchen", reward=brightness, seed=1, **SMALL)
    with pytest.raises(ArgumentError, match="control video"):
        Cosmos3WorldPipeline.from_pretrained(folder_of("sim-transfer")).as_gym_env("a street", reward=brightness)
    with sim.as_gym_env("a kitchen", reward=brightness, **SMALL) as env, pytest.raises(ArgumentError, match="shape"):
        env.step(np.zeros(3))
