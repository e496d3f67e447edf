"""An episode's lasting traits, which a table's world model draws together with the first state.

They are its fixed actions, the means of its other actions and of its reward, how often each action repeats,
and its length. A real episode's follow from its own rows alone. Rollouts leave them out, so the diffusion
model learns how people differ from its memory, and needs nothing more to continue a real episode.
"""

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.model.encoding import MOST_REMEMBERED_CLASSES, Scale
from privorl.model.generator import Featurizer

# The memory holds standard scores, and a part's inputs span about ±1.
SCALE = 0.5
MEAN = Scale(low=-2.5, high=2.5, span=(-1.0, 1.0))


class Traits:
    """`columns` and `scales` describe them. Other data than a table's episodes has none."""

    def __init__(self, featurizer: Featurizer) -> None:
        encoding, self.featurizer, self.memory = featurizer.encoding, featurizer, featurizer.memory
        layout, chances = encoding.layout, np.array(encoding.lengths)
        self.longest = len(chances)
        self.used = featurizer.remembers and self.memory.of_table and self.longest > 1
        # Where episodes terminate, their length is an outcome of their steps.
        self.has_length = bool(self.used and not chances[:, 0].any() and np.count_nonzero(chances) > 1)
        self.has_reward = layout.reward.low is None or layout.reward.low != layout.reward.high
        self.fixed = [n for n, column in enumerate(layout.actions) if column.static and self.used]
        self._features = _features(self.memory.doing.columns, layout.actions)
        self.owners = [self.memory.doing.columns[feature] for feature in self._features]
        # A real number never recurs.
        self._repeating = sorted({n for n in self.owners if layout.actions[n].kind != "number"})

        means = (len(self.owners) + self.has_reward + len(self._repeating)) * self.used
        self.columns = [layout.actions[n] for n in self.fixed] + [Column(name="mean")] * means
        self.scales = [encoding.scales[len(layout.observations) + n] for n in self.fixed] + [MEAN] * means
        if self.has_length:
            self.columns.append(Column(name="length"))
            self.scales.append(Scale(low=-1e9, high=1e9, span=(1.0, self.longest), knee=1.0))

    def of(self, data: Episodes) -> np.ndarray:
        """(episode, trait)."""
        if not self.used:
            return np.zeros((len(data), 0))
        memory, lengths = self.memory, data.lengths[:, None]
        means = memory.sums(data)[data.offsets[1:] - 1] / lengths
        doing, earned, _ = self.parts(means[:, memory.done_blocks[0]])
        repeats = SCALE * means[:, memory.repeats][:, self._repeating]
        fixed = data.actions[data.offsets[:-1]][:, self.fixed]
        return np.hstack([fixed, doing, earned, repeats, lengths[:, : self.has_length]])

    def split(self, traits: np.ndarray) -> list[np.ndarray]:
        """The means of the actions and of the reward, each feature's action's repeats, and the length."""
        sizes = len(self.fixed), len(self.owners), self.has_reward, len(self._repeating)
        _, doing, earned, repeats, length = np.split(traits, np.cumsum(sizes), 1)
        repeats = repeats @ np.equal.outer(self._repeating, self.owners)
        return [doing, earned, repeats, length]

    def parts(self, done: np.ndarray) -> list[np.ndarray]:
        """Of a vector like `Memory.done`: what was done, what it earned, and their products."""
        width = self.memory.doing.width
        doing, earned, products = np.split(SCALE * done, [width, width + 1], 1)
        if not self.has_reward:
            return [doing[:, self._features], earned[:, :0], products[:, :0]]
        return [doing[:, self._features], earned, products[:, self._features]]


def _features(owners: list[int], actions: tuple[Column, ...]) -> list[int]:
    """Of the memory's features of the actions, those that a regression can use."""
    kept = []
    for number, column in enumerate(actions):
        if not column.static and len(column.values) <= MOST_REMEMBERED_CLASSES:
            own = [feature for feature, owner in enumerate(owners) if owner == number]
            # Of two classes, one says it all.
            kept += own[column.kind == "category" and len(own) <= 2 :]
    return kept
