"""Compares fitted Q evaluation with true discounted returns, on tasks that have a simulator."""

import argparse

import numpy as np

from privorl.data.episodes import Episodes
from privorl.evaluation.agents import fqe
from privorl.evaluation.agents.simulator import Policy, Simulator
from privorl.evaluation.agents.training import train
from privorl.evaluation.agents.utility import DISCOUNT
from privorl.tasks import collect
from privorl.tasks.maze import MazeEnv

SEED = 100
UPDATES = 2000


def maze_policies(data: Episodes) -> dict[str, Policy]:
    env, rng = MazeEnv("medium"), np.random.default_rng(SEED)

    def controller(target: int, mistakes: float) -> Policy:
        def act(states: np.ndarray, _: np.ndarray | None) -> np.ndarray:
            steered = env.steer(states, np.full(len(states), target))
            return np.where(
                rng.random((len(states), 1)) < mistakes, rng.uniform(-1, 1, steered.shape), steered
            )

        return act

    return {
        "controller, to the far corner": controller(0, 0),
        "random": controller(env.goal, 1),
        "controller, half random": controller(env.goal, 0.5),
        "controller": controller(env.goal, 0),
        "IQL": train(data, "iql", SEED, discount=DISCOUNT, updates=UPDATES),
    }


def sepsis_policies(data: Episodes) -> dict[str, Policy]:
    rng = np.random.default_rng(SEED)
    trained = {
        name.upper(): train(data, name, SEED, discount=DISCOUNT, updates=UPDATES) for name in ("bc", "cql")
    }
    return {"random": lambda states, _: rng.integers(25, size=(len(states), 1)).astype(float), **trained}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Task | Policy | True value | FQE |\n|---|---|---|---|")
    for task, policies, episodes in ("maze-medium", maze_policies, 200), ("sepsis", sepsis_policies, 1500):
        data = collect(task)
        logged, estimate = (
            fqe.behaviour_value(data, DISCOUNT),
            fqe.estimate(data, data.actions, DISCOUNT, SEED),
        )
        print(f"| {task} | logged behaviour | {logged:.3g} | {estimate:.3g} |", flush=True)
        with Simulator(data.layout.env_spec or "", data.layout) as simulator:
            # FQE's value ends where the log's episodes do.
            simulator.horizon = int(data.lengths.max())
            for name, policy in policies(data).items():
                rewards = simulator.play(policy, episodes)
                values = rewards @ DISCOUNT ** np.arange(rewards.shape[1])
                truth = f"{values.mean():.3g} ± {1.96 * values.std() / np.sqrt(episodes):.2g}"
                estimate = fqe.estimate(data, fqe.chosen_actions(policy, data.layout, data), DISCOUNT, SEED)
                print(f"| {task} | {name} | {truth} | {estimate:.3g} |", flush=True)


if __name__ == "__main__":
    main()
