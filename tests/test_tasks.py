import gymnasium as gym
import numpy as np
import pytest

from privorl import InputError, tasks
from privorl.tasks.maze import HOLD, MazeEnv


@pytest.mark.slow
@pytest.mark.parametrize("name", ["open", "umaze", "medium", "large"])
def test_collected_steps_are_those_of_gymnasium_robotics(name):
    data, oracle = tasks.collect(f"maze-{name}", 2), MazeEnv(name)
    point_maze = pytest.importorskip("gymnasium_robotics.envs.maze.point_maze")
    maps = pytest.importorskip("gymnasium_robotics.envs.maze.maps")
    grid = getattr(maps, {"open": "OPEN", "umaze": "U_MAZE"}.get(name, f"{name.upper()}_MAZE"))
    env = point_maze.PointMazeEnv(maze_map=grid, reward_type="dense", continuing_task=True)
    env.reset(seed=0)
    env.goal = oracle.centres[oracle.goal]
    for row in range(0, data.steps, 3):
        env.point_env.set_state(*np.split(data.observations[row].astype(float), 2))
        results = [env.step(data.actions[row]) for _ in range(HOLD)]
        np.testing.assert_allclose(results[-1][0]["observation"], data.next_observations[row], atol=1e-3)
        assert sum(result[1] for result in results) == pytest.approx(data.rewards[row], abs=1e-3)
    assert not oracle.in_wall(data.observations).any() and oracle.in_wall(np.full((1, 2), 9.0)).all()
    assert data.reference_scores[1] > 3 * data.reference_scores[0]
    assert gym.make(gym.envs.registration.EnvSpec.from_json(data.layout.env_spec)).reset()[0].shape == (4,)


def test_sepsis_has_the_published_survival():
    data = tasks.collect("sepsis", 600)
    assert data.observations.shape[1] == 47 and len(data.layout.actions[0].values) == 25
    assert data.returns.mean() == pytest.approx(0.78, abs=0.05)


def test_the_taxis_controller_takes_the_shortest_routes():
    # The best mean return over all 300 starts is 7.93, with a deviation of 2.6. The reference plays 50.
    data = tasks.collect("taxi", 20)
    assert data.reference_scores[1] == pytest.approx(7.93, abs=1.2)
    assert len(data.layout.observations[0].values) == 500 and data.terminated.all()


def test_a_task_is_cached_except_in_a_dry_run(monkeypatch):
    monkeypatch.setitem(tasks.TASKS, "small", tasks.Task("sepsis", 3, 0))
    with tasks.uncached():
        first = tasks.collect("small")
    assert not tasks.cache_folder().exists()
    tasks.collect("small")
    monkeypatch.setitem(tasks.TASKS, "small", tasks.Task("no_such_module", 3, 0))
    np.testing.assert_array_equal(tasks.collect("small").observations, first.observations)
    with pytest.raises(InputError, match="maze-medium"):
        tasks.collect("maze")
