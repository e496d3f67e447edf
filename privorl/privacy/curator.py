"""The only holder of sensitive rows. Whatever it returns has passed through a mechanism of the plan."""

import math
from collections.abc import Callable

import torch
from pydantic import BaseModel
from torch import nn

from privorl.data.declarations import emptied, with_chosen_values
from privorl.data.episodes import Episodes
from privorl.errors import InputError
from privorl.privacy.dpsgd import CLIP_LIMITS, DpSgd, Objective, Optimiser
from privorl.privacy.plan import Budget
from privorl.privacy.selection import Count, Divide, Selection, public_layout, select
from privorl.privacy.sums import Noisy, Query, noisy_sums
from privorl.privacy.units import Units
from privorl.runtime.checkpoints import Checkpoints, Tensors, strides

# Shares that add up to 1 on paper may pass it by this much in floating point.
ROUNDING = 1e-12


class Spent(BaseModel):
    """For the key of each answer and each training, its mechanism and the share of it that was taken."""

    shares: dict[str, tuple[str, float]] = {}


class Curator:
    """`select` comes first, and sets `count` (noisy), `layout` and `plan`. Then come `sum` and `train`.

    Each result is stored under its key before it is returned. A resumed run that asks again gets it back.
    With several sites, each has a curator, and what they add up is their stored, noised results.
    """

    def __init__(self, data: Episodes, budget: Budget, checkpoints: Checkpoints) -> None:
        self.budget, self.checkpoints, self.device = budget, checkpoints, checkpoints.cluster.device
        self._units = Units(data, budget.unit)
        self._asked: set[str] = set()
        self._spent = checkpoints.cluster.on_rank_zero(
            lambda: checkpoints.load_record("spent", Spent) or Spent()
        )
        # What the owner declares now. A resumed run may have added to what it began with.
        self.declared = public_layout(data.layout)

    @classmethod
    def following(cls, selection: Selection, data: Episodes, checkpoints: Checkpoints) -> "Curator":
        """A curator with a plan of the caller's making, for audits. Nothing that it gives may be released."""
        plan = selection.plan
        curator = cls(
            data, Budget(unit=plan.unit, epsilon=plan.epsilon or math.inf, delta=plan.delta), checkpoints
        )
        curator._follow(selection)
        return curator

    def select(self, divide: Divide) -> None:
        """Draws the count and the categories, and freezes a plan with the budget that is left."""

        def draw() -> Selection:
            if self._spent.shares and not self.checkpoints.has("census"):
                raise self._lost("census")
            return select(self._units, self.budget, divide, self.checkpoints)

        self._claim("census")
        selection = self.checkpoints.record("census", Selection, draw)
        if selection.layout.table is None and emptied(selection.layout):
            # Such a run stops before its first sum, so it can go on with values that were declared since.
            layout = with_chosen_values(self.declared, selection.layout)
            selection = selection.model_copy(update={"layout": layout})
            self.checkpoints.save_record("census", selection)
        self._follow(selection)
        self._spent.shares["census"] = "categories", 1.0

    def sum(self, name: str, query: Query, share: float = 1.0, key: str | None = None) -> Noisy:
        """The query's sums, with the noise of this share of the mechanism's μ² = 1 / multiplier².

        Queries and shares may follow from earlier answers. While the shares add up to at most 1, they are
        together as private as the one planned mechanism (Smith and Thakurta 2022).
        """
        multiplier = self.plan.noise_on_all(name)

        def draw() -> Tensors:
            noisy = noisy_sums(self._units, query, multiplier / math.sqrt(share))
            sums = {str(n): torch.from_numpy(array) for n, array in enumerate(noisy.sums)}
            return sums | {"deviation": torch.tensor(noisy.deviation, dtype=torch.float64)}

        key = key or name
        _, found = self._spend(name, key, share, draw)
        own = [found[str(n)] for n in range(len(found) - 1)]
        sums, deviation = self.checkpoints.sites.total(key, own, float(found["deviation"]))
        return Noisy([tensor.numpy() for tensor in sums], deviation)

    def train(
        self,
        name: str,
        module: nn.Module,
        objective: Objective,
        optimiser: Optimiser,
        steps: int | None = None,
        key: str | None = None,
    ) -> None:
        """DP-SGD to the end, with all of the mechanism's steps or some. It changes only the module's weights.

        Steps are written off before they run, so a crash forfeits the last few instead of repeating them.
        """
        planned, key, saved = self.plan.gaussian(name), key or name, self.checkpoints
        trainer = DpSgd(
            module, objective, optimiser, planned, self._units, self.count, saved.cluster, saved.sites
        )
        state = optimiser.state | {"clip": trainer.clip, "spent": torch.tensor(0)}
        share, found = self._spend(name, key, 1.0 if steps is None else steps / planned.steps, lambda: state)
        saved.restore(key, state, found)
        # Whatever the others say, no site takes a step again that it has written off.
        spent = saved.sites.records(key, Count(value=int(state["spent"])))
        saved.restore(key, state, saved.sites.tensors_from_leader(key, lambda: state))
        state["spent"].fill_(max(each.value for each in spent))
        trainer.clip.clamp_(*CLIP_LIMITS)
        # A training that was begun keeps the length that it was charged for.
        state["share"], trainer.steps = torch.tensor(share, dtype=torch.float64), round(share * planned.steps)
        if state["spent"] > trainer.steps:
            raise saved.unfit(key)
        finished = state["spent"] == trainer.steps
        for stride in strides(int(state["spent"]), trainer.steps, f"DP-SGD on {objective.title}"):
            saved.refuse_if_sealed(key)
            state["spent"].fill_(stride.stop)
            saved.save(key, state)
            for number in stride:
                trainer.step(number)
        # The ledger may hold a digest of a finished one, and the leading site's copy can differ by rounding.
        if not finished:
            saved.save(key, state)
        optimiser.finish()
        saved.sites.copy_from_leader(key, {"weights": optimiser.weights})

    def digest(self) -> str:
        """Of every noised result so far. Two attempts that drew anything apart differ in it."""
        return self.checkpoints.digest(self._spent.shares)

    def _follow(self, selection: Selection) -> None:
        self.count, self.layout, self.plan = selection.count, selection.layout, selection.plan
        self._units = Units(self._units.data.recode(selection.layout), selection.plan.unit)

    def _claim(self, key: str) -> None:
        if key in self._asked:
            raise ValueError(f'"{key}" was asked for twice. Give each sum and each training its own key.')
        self._asked.add(key)

    def _spend(self, name: str, key: str, share: float, draw: Callable[[], Tensors]) -> tuple[float, Tensors]:
        """What is stored under `key`, or else a new draw. Either way it is charged once, at its own share."""
        saved, shares = self.checkpoints, self._spent.shares

        def once() -> tuple[float, Tensors]:
            self._claim(key)
            found = saved.load(key)
            if key in shares and (found is None or shares[key][0] != name):
                raise self._lost(key)
            taken = share if found is None else float(found["share"])
            others = math.fsum(part for k, (of, part) in shares.items() if of == name and k != key)
            if not 0 < taken <= 1 + ROUNDING - others:
                raise ValueError(f'"{key}" asks for {taken:g} of "{name}", of which {1 - others:g} is left.')
            if found is None:
                found = saved.tensors(
                    key, lambda: draw() | {"share": torch.tensor(share, dtype=torch.float64)}
                )
            shares[key] = name, taken
            saved.save_record("spent", self._spent)
            return taken, {k: tensor for k, tensor in found.items() if k != "share"}

        return saved.cluster.on_rank_zero(once)

    def _lost(self, key: str) -> InputError:
        return InputError(
            f'{self.checkpoints.folder} no longer holds this run\'s "{key}", and repeating that would spend '
            "the budget twice. Restore it from a copy, or start a new run."
        )
