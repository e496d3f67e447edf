"""The inputs that tell each part of a table's world model about the rest of the episode."""

from collections.abc import Sequence

import numpy as np
import torch

from privorl.method.world.parts import Steps
from privorl.method.world.traits import SCALE, Traits
from privorl.model.memory import History


class Past:
    """The episode's traits, its last step, its memory and the table's time. For other data it is empty."""

    def __init__(self, traits: Traits) -> None:
        self.traits, self.memory = traits, traits.memory
        state, history = traits.featurizer.blank(1)
        assert history is not None
        known = [*(x.numpy() for x in (state, *history)), np.ones((1, len(traits.columns)))]
        blank = Steps(*known)
        widths = {name: block.shape[1] for name, block in self._blocks(blank).items()}
        edges = np.cumsum([0, *widths.values()]) - sum(widths.values())
        self._places = dict(zip(widths, map(range, edges, edges[1:]), strict=True))
        self.numeric = [name in ("now", "length") for name, width in widths.items() for _ in range(width)]

    def __call__(self, steps: Steps) -> np.ndarray:
        return np.hstack([np.zeros((len(steps.time), 0)), *self._blocks(steps).values()])

    def places(self, *names: str) -> list[Sequence[int]]:
        """Of these blocks of inputs, counted back from the last input."""
        return [self._places.get(name, ()) for name in names]

    def _blocks(self, steps: Steps) -> dict[str, np.ndarray]:
        traits, memory = self.traits, self.memory
        if not traits.used:
            return {}
        known = (steps.time, steps.last_action, steps.last_reward, steps.means)
        history, first = History(*map(torch.from_numpy, known)), steps.time[:, None] == 0
        doing, earned, products = traits.parts(memory.done(history.action, history.reward).numpy() * ~first)
        usual_action, usual_reward, repeats, length = traits.split(steps.traits)
        plain, *fading = (traits.parts(steps.means[:, block]) for block in memory.done_blocks)
        left = [length, length - steps.time[:, None]] if traits.has_length else [length]
        return {
            "usual action": usual_action,
            "usual reward": usual_reward,
            # A habit of repeating pulls toward whichever action came last.
            "habit": doing * repeats / SCALE,
            "last action": doing,
            "last reward": earned,
            "last product": products,
            "first": first,
            "fading products": np.hstack([products[:, :0], *(parts[2] for parts in fading)]),
            "other means": np.hstack([*plain, *(part for parts in fading for part in parts[:2])]),
            "mean observations": SCALE * steps.means[:, memory.seen],
            "now": memory.now(torch.from_numpy(steps.state), history).numpy(),
            "length": 2 * np.log(np.hstack(left)) / np.log(traits.longest) - 1,
        }
