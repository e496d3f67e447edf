"""Makes drawn rows keep the rules and the time grid. Declared ones must hold, and found ones should."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from privorl.errors import InputError
from privorl.model.conditional import CONTINUES, TRUNCATES
from privorl.model.generator import Generator
from privorl.model.random import Random
from privorl.rules import Rule, breaches, declared_rules, parse_rule, quote
from privorl.sampling.clock import Clock
from privorl.sampling.drawing import draw_starts
from privorl.sampling.exchange import exchange
from privorl.sampling.hazards import ending_at_limit
from privorl.sampling.repair import LAST_RESORT, Repair
from privorl.sampling.rows import Draft, RowFormat

REDRAWS = 3
# Redrawing keeps the model's conditional distribution, which repair does not. This share of rows may take it.
REDRAWN_SHARE = 0.5
# What later values are drawn from moves less readily than what was just drawn.
EARLIER = 100.0


class UnmetRuleError(InputError):
    pass


@dataclass(frozen=True)
class Verdict:
    rows: np.ndarray
    # The next row's state and time.
    following: np.ndarray
    # Which rows to draw again. Of the others, those that were repaired.
    again: np.ndarray
    repaired: np.ndarray
    # Where a declared rule is still broken: by the row, and by the state that follows it.
    failed: np.ndarray
    stuck: np.ndarray


class Constraints:
    """Only `strict` ones give up a row. With `separate`, what happens to a row never depends on others."""

    def __init__(self, model: Generator, random: Random, strict: bool = True, separate: bool = False) -> None:
        self.model, self.random, self.strict, self.separate = model, random, strict, separate
        encoding = model.featurizer.encoding
        layout = encoding.layout
        form = self.form = RowFormat(layout)
        self.clock = Clock(encoding) if any(column.clock for column in layout.observations) else None
        self.repair = Repair(encoding, form, self.clock, random)
        self.declared = declared_rules(layout)
        self.rules = [*self.declared, *(parse_rule(text, layout) for text in encoding.rules)]
        self.episodes = model.featurizer.autoregressive
        self.ending = ending_at_limit(encoding.lengths)
        lengths = np.flatnonzero(np.any(encoding.lengths, 1)) + 1
        # For each number of rows, how many more an episode needs before it can end.
        counts = np.arange(len(encoding.lengths) + 2)
        self.needed = np.append(lengths, counts[-1])[np.searchsorted(lengths, counts)] - counts

        known = np.zeros(form.width, bool)
        known[form.state] = known[form.time] = True
        self.on_start = [rule for rule in self.rules if known[form.read_by(rule.tree)].all()]
        self.on_state = [rule for rule in self.rules if (known | form.static)[form.read_by(rule.tree)].all()]
        self.on_row = [rule for rule in self.rules if rule in self.declared or rule not in self.on_start]
        named = {form.places[name] for rule in self.declared for name in rule.columns}
        if separate and layout.table:
            # Given rows keep all their digits, so the table's writer rounds nothing.
            named |= {i for i, column in enumerate(layout.columns) if not column.clock}
        self.shown = [i for i, column in enumerate(layout.columns) if i in named and column.kind == "number"]
        self.redrawn = set(filter(self._may_redraw, self.rules))
        self.unmet: Counter[str] = Counter()
        self._tallies: dict[str, np.ndarray] = {}

    @classmethod
    def if_any(cls, model: Generator, random: Random, strict: bool) -> "Constraints | None":
        encoding = model.featurizer.encoding
        schema = encoding.layout.table
        wanted = encoding.rules or encoding.times or (schema and (schema.rules or schema.time_grid))
        return cls(model, random, strict) if wanted else None

    def error(self) -> UnmetRuleError:
        return UnmetRuleError(
            f"The rule {quote(self.unmet.most_common(1)[0][0])} cannot be met: next to no row that the model "
            "draws keeps it or can be mended, within the columns' bounds and the other rules."
        )

    def starts(self, count: int) -> Tensor:
        """A start that still breaks a declared rule fails with its first step."""
        form, clock = self.form, self.clock
        rows, pending = form.blank(count), np.arange(count)
        costs = np.full(form.width, np.inf)
        costs[form.state], costs[form.time] = 1, LAST_RESORT if clock else np.inf
        costs[form.static] *= EARLIER
        for redraws in range(REDRAWS, -1, -1):
            drawn = form.blank(len(pending))
            drawn[:, form.state] = draw_starts(self.model, len(pending), self.random).cpu().numpy()
            patient, outside = np.full(len(pending), redraws > 0), np.zeros(len(pending), bool)
            if clock:
                outside = patient & ~clock.grid.within(drawn[:, clock.start])
                drawn[:, form.time] = clock.begin(drawn[:, clock.start], self.needed[1] * self.episodes)
            draft = self._draft(drawn, form.blank(len(pending)), costs)
            again, _, failed = self._settle("start", self.on_start, draft, patient, ~outside)
            rows[pending] = drawn
            if not len(pending := pending[again | outside | (failed & patient)]):
                break
        if clock:
            rows[:, clock.start] = rows[:, form.time]
            rows[:, clock.gap] *= not self.episodes
        return torch.from_numpy(rows[:, form.state].copy()).to(self.model.featurizer.device)

    def first_times(self, states: Tensor) -> Tensor:
        return states[:, self.clock.start] if self.clock else states.new_zeros(len(states))

    def following(self, rows: np.ndarray, after: np.ndarray, needed: np.ndarray) -> np.ndarray:
        """The next rows as far as known, with an infinite time past the last. `needed` includes them."""
        result = np.where(self.form.static, rows, np.nan)
        result[:, self.form.state] = after
        if self.clock:
            times, gaps = rows[:, self.form.time], after[:, self.clock.gap]
            result[:, self.form.time] = self.clock.advance(times, gaps, needed - 1)
        return result

    def step(self, draft: Draft, following: np.ndarray, patient: np.ndarray) -> Verdict:
        """Checks whole rows, and then the states that follow. `patient` ones may be drawn again."""
        form, rows = self.form, draft.rows
        drawn = np.isfinite(draft.costs).any(1)
        again, repaired, failed = self._settle("row", self.on_row, draft, patient, drawn)

        last = np.isinf(following[:, form.time])
        following[:, form.static] = rows[:, form.static]
        if self.clock:
            following[last, form.time] = rows[last, form.time] + following[last, self.clock.gap]
        costs = np.full((len(rows), form.width), np.inf)
        costs[:, form.state] = 1
        costs[:, form.static] = np.inf
        if self.clock:
            costs[~last, form.time] = LAST_RESORT
        # A final state is in no row, so it is mended if it can be, and decides nothing.
        going = rows[:, form.end] == (CONTINUES if self.episodes else TRUNCATES)
        going &= form.layout.max_steps != 1
        next_draft = Draft(following, rows, costs, draft.endings)
        later, mended, stuck = self._settle(
            "state", self.on_state, next_draft, patient & going, ~again & ~failed, going
        )
        if self.clock:
            following[:, self.clock.gap] = following[:, form.time] - rows[:, form.time]
        stuck &= going
        again |= later | (patient & (failed | stuck))
        return Verdict(rows, following, again, repaired | mended, failed & ~again, stuck & ~again)

    def row_costs(self, first: np.ndarray) -> np.ndarray:
        form = self.form
        costs = np.ones((len(first), form.width))
        costs[:, form.state], costs[:, form.time] = EARLIER, np.inf
        fixed = np.tile(form.static, (len(first), 1))
        fixed[first, form.action] = False
        return np.where(fixed, np.inf, costs)

    def _draft(self, rows: np.ndarray, before: np.ndarray, costs: np.ndarray) -> Draft:
        return Draft(rows, before, np.tile(costs, (len(rows), 1)), np.ones((len(rows), 3), bool))

    def _settle(
        self,
        stage: str,
        rules: Sequence[Rule],
        draft: Draft,
        patient: np.ndarray,
        wanted: np.ndarray,
        counted: np.ndarray | bool = True,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Mends the `wanted` rows in place. Says which to draw again, which it changed, and which fail."""
        rows, failed = draft.rows, np.zeros(len(draft.rows), bool)
        for place in self.shown:
            # Rounding afterwards could break a rule.
            fresh = (draft.costs[:, place] < np.inf) & (rows[:, place] != draft.before[:, place])
            if not (stage == "row" and place < self.form.state.stop):
                rows[fresh, place] = self.repair.rounded(place, rows[fresh, place])
        if not rules:
            return failed, failed.copy(), failed.copy()
        named = self.form.named(rows, draft.before)
        broken = breaches(rules, named).T & wanted[:, None]
        exchanged = failed.copy()
        if broken.any() and not self.separate:
            free = (draft.costs < LAST_RESORT) & (wanted & counted)[:, None]
            # The rest of a row was drawn given its state.
            free[:, self.form.state] &= stage != "row"
            exchanged = exchange(draft, rules, broken, free, self.form, self.random)
        again = patient & broken[:, self._worth_redrawing(stage, rules, broken[wanted & counted])].any(1)
        repaired = broken.any(1) & ~again
        if repaired.any():
            rules = self.rules if stage == "row" else rules
            declared = [rule for rule in rules if rule in self.declared]
            rows[repaired] = self.repair(draft[repaired], declared, rules[len(declared) :])
            named = self.form.named(rows, draft.before)
            for rule in declared:
                unmet = repaired & ~rule.holds(named)
                self.unmet[rule.text] += int((unmet & counted).sum())
                failed |= unmet
        return again, repaired | exchanged, failed

    def _worth_redrawing(self, stage: str, rules: Sequence[Rule], broken: np.ndarray) -> np.ndarray:
        """The rules that are least often broken, as far as the share allows."""
        tally = self._tallies.setdefault(stage, np.zeros(len(rules) + 1))
        tally += 0 if self.separate else np.append(broken.sum(0), len(broken))
        shares = np.where([rule in self.redrawn for rule in rules], tally[:-1] / (tally[-1] + 8), np.inf)
        order = np.argsort(shares, kind="stable")
        return order[np.cumsum(shares[order]) <= REDRAWN_SHARE]

    def _may_redraw(self, rule: Rule) -> bool:
        """Equations are solved at once.

        The data keeps a found rule, so the model's averages are those of rows that keep it. Rejection would
        shift them all, and is left for where repair would have to guess among categories.
        """
        columns = self.form.layout.columns
        read = [columns[place] for place in self.form.read_by(rule.tree) if place < len(columns)]
        if rule not in self.declared:
            return len(self.form.read_by(rule.tree)) == 1 and any(len(column.values) > 2 for column in read)
        return rule.tree.op != "==" or all(column.kind == "category" for column in read)
