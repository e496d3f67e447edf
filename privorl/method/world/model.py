"""A small model of starts, actions, dynamics, endings and rewards, whose rollouts start the diffusion."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.special import softmax

from privorl.config import Config
from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.method.world.columns import Columns
from privorl.method.world.linear import Basis, choose
from privorl.method.world.parts import Exit, Part, States, Steps, Value
from privorl.method.world.past import Past
from privorl.method.world.traits import Traits
from privorl.model.encoding import Encoding, Scale
from privorl.model.generator import Featurizer

PROPOSALS = 5
CONTROLLED_STEPS = 10
# Rollouts that are stuck are cut short, which costs little, so they get less than a release does.
EFFORT = 3


class World:
    # First states, and states at any time.
    starts: States
    anywhere: States
    exits: tuple[Exit, ...] = ()
    # Smaller weights for the dynamics' mean, which predict the real steps nearly as well.
    shrunk: np.ndarray | None = None
    # If set, the policy proposes several actions, and weighs each by exp(its next state's value).
    value: Value | None = None
    # Whether actions stop at their spans. A linear policy would push far harder than any real one did.
    saturates: bool = False
    # What the dynamics and the rewards leave to chance, as a share of how much they vary.
    spreads: tuple[float, float] = (1.0, 1.0)

    def __init__(self, encoding: Encoding, config: Config) -> None:
        self.encoding, self.episodic = encoding, config.level == "trajectory"
        episodic = self.episodic
        # For the sampling loop, to which a transition is an episode of one step.
        one_step = {} if episodic else {"lengths": ((0.0, 1.0),)}
        looped = {
            "level": "trajectory",
            "history": episodic and config.history,
            "effort": min(config.effort, EFFORT),
        }
        self.featurizer = Featurizer(encoding.model_copy(update=one_step), config.model_copy(update=looped))
        layout, scales, split = encoding.layout, encoding.scales, len(encoding.layout.observations)
        state = self.state = Columns(layout.observations, scales[:split], laws=encoding.laws)
        action = Columns(layout.actions, scales[split:-1])
        traits = self.traits = Traits(self.featurizer)
        self.past = Past(traits)
        # What `starts` and `anywhere` draw.
        self.start = Columns(
            [*layout.observations, *traits.columns], [*scales[:split], *traits.scales], laws=encoding.laws
        )
        # A machine's rewards are simplest in their own units. A table's amounts keep their skew.
        linear = {} if traits.used else {"knee": None}
        reward = Columns([layout.reward], [scales[-1].model_copy(update=linear)])
        change = Columns(layout.observations, scales[:split], changing=True, laws=encoding.laws)
        ending = Columns([Column(name="terminated", kind="category", values=(0, 1))], [Scale()])
        self._action_spans = np.reshape([s.span or (-np.inf, np.inf) for s in scales[split:-1]], (-1, 2)).T
        clock = [True] * episodic

        def time(steps: Steps) -> np.ndarray:
            return (2 * steps.time[:, None] / len(encoding.lengths) - 1)[:, : len(clock)]

        def situation(steps: Steps) -> np.ndarray:
            past = np.hstack([action.inputs(steps.last_action), reward.inputs(steps.last_reward)])
            past = past * (steps.time[:, None] > 0) if episodic else past[:, :0]
            return np.hstack([state.inputs(steps.state), past, time(steps)])

        def choice(steps: Steps) -> np.ndarray:
            return np.hstack([state.inputs(steps.state), action.inputs(steps.action)])

        def outcome(steps: Steps) -> np.ndarray:
            return np.hstack([state.inputs(steps.after), time(steps)])

        def whole(steps: Steps) -> np.ndarray:
            return np.hstack([steps.terminated, choice(steps), state.inputs(steps.after)])

        def part(
            columns: Columns,
            inputs: Callable[[Steps], np.ndarray],
            interacting: list[bool],
            others: list[bool],
        ) -> Part:
            basis = Basis(np.array(interacting + others + self.past.numeric, bool), len(interacting))
            return Part(columns, lambda steps: np.hstack([inputs(steps), self.past(steps)]), basis)

        known, history = state.numeric + action.numeric, (action.numeric + reward.numeric) * episodic
        self.policy = part(action, situation, state.numeric, history + clock)
        self.dynamics = part(change, choice, known, [])
        self.ending = part(ending, outcome, state.numeric, clock)
        self.reward = part(reward, whole, [False, *known, *state.numeric], [])

    def likely(self, part: Part, may_end: bool, numbers: bool) -> list[Sequence[int]]:
        """Groups of the inputs that a part is fitted on, before others are chosen by their noisy evidence."""
        state, action, past = self.state.width, self.policy.columns.width, self.past.places
        if not self.traits.used:
            if part is self.reward:
                # Classes prune no terms, so the state would leave them no room for the action.
                return [range(may_end), range(1, 1 + state * numbers)]
            firsts = (self.policy, state), (self.dynamics, state + action)
            return [range(count) for own, count in firsts if own is part]
        columns = [self.encoding.layout.observations[owner] for owner in self.state.owners]
        changing = [place for place, column in enumerate(columns) if not column.static]
        if part is self.policy:
            amounts = [place for place in changing if self.state.numeric[place] and not columns[place].clock]
            return [
                *past("usual action", "last action", "habit"),
                amounts,
                *past("last product", "fading products"),
            ]
        if part is self.dynamics:
            return [changing, range(state, state + action), *past("length", "now")]
        if part is self.reward:
            return [
                range(may_end),
                *past("usual reward", "last reward", "now"),
                range(1 + state, 1 + state + action),
            ]
        return []

    @property
    def is_controlled(self) -> bool:
        """Whether actions steer a continuous state, for long enough that small errors can make it drift."""
        long = self.episodic and self.encoding.mean_length >= CONTROLLED_STEPS
        return bool(long and self.dynamics.columns.count and self.encoding.layout.actions)

    def expected(self, steps: Steps) -> np.ndarray:
        """The next state with no noise, and with its classes as they were."""
        columns, numbers = self.dynamics.columns, self.dynamics.numbers
        values = numbers.mean(self.dynamics.inputs(steps)) if numbers else np.zeros((len(steps.state), 0))
        classes = columns.codec.classes(torch.from_numpy(steps.state)).numpy().clip(0)
        return columns.decode(values, classes, steps.state.astype(np.float64))

    def blank(self, states: np.ndarray) -> Steps:
        count = len(states)
        actions = np.zeros((count, len(self.encoding.layout.actions)))
        means = np.zeros((count, self.featurizer.running_width * self.traits.used), np.float32)
        traits = np.ones((count, len(self.traits.columns)))
        return Steps(states, np.zeros(count, np.int64), actions, np.zeros((count, 1)), means, traits)

    def situations(self, data: Episodes, rows: np.ndarray) -> Steps:
        return Steps.of(data, rows, self.traits) if self.episodic else self.blank(data.observations[rows])

    def act(self, steps: Steps, rng: np.random.Generator) -> np.ndarray:
        static = np.array([column.static for column in self.encoding.layout.actions], bool)
        actions = self.policy.draw(steps, rng)
        if self.saturates:
            actions = actions.clip(*self._action_spans)
        actions[:, self.traits.fixed] = steps.traits[:, : len(self.traits.fixed)]
        return np.where(static & (steps.time[:, None] > 0), steps.last_action, actions)

    def proposals(
        self, steps: Steps, value: Value, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions as (row, proposal, column), and the values of the states that they lead to."""
        tried = steps.take(np.arange(len(steps.time)).repeat(PROPOSALS))
        tried.action = self.act(tried, rng)
        # Roughly the next states' inputs. Decoding them would take longer than all the rest.
        inputs, numbers = self.dynamics.inputs(tried), self.dynamics.numbers
        assert numbers is not None
        after = self.dynamics.columns.moved(inputs[:, : self.state.width], numbers.mean(inputs), self.state)
        values = value.features(after) @ value.weights
        return tried.action.reshape(len(steps.time), PROPOSALS, -1), values.reshape(-1, PROPOSALS)

    def has_exited(self, scores: np.ndarray, share: float = 1.0) -> np.ndarray:
        return np.any([np.zeros(len(scores), bool), *(own.passed(scores, share) for own in self.exits)], 0)

    def terminations(self, steps: Steps, rng: np.random.Generator) -> np.ndarray:
        drawn = self.ending.draw(steps, rng)
        return (
            np.maximum(drawn, self.has_exited(self.state.inputs(steps.after))[:, None])
            if self.exits
            else drawn
        )

    def complete(self, steps: Steps, rng: np.random.Generator) -> Steps:
        if self.value:
            actions, values = self.proposals(steps, self.value, rng)
            steps.action = actions[np.arange(len(values)), choose(softmax(values, 1), rng)]
        else:
            steps.action = self.act(steps, rng)
        steps.after = self.dynamics.draw(steps, rng)
        steps.terminated = self.terminations(steps, rng)
        steps.reward = self.reward.draw(steps, rng)
        return steps
