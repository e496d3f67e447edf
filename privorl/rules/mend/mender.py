"""Checks drawn rows against their rules, and chooses each broken row's remedy."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from privorl.data.layout import Layout
from privorl.data.rows import CONTINUES, TRUNCATES
from privorl.errors import InputError
from privorl.rules.declared import declared_rules
from privorl.rules.mend.candidates import Candidates
from privorl.rules.mend.clock import Clock
from privorl.rules.mend.draft import BUILT_UPON, FIXED, LAST_RESORT, Draft, RowFormat, Spread, Uniform
from privorl.rules.mend.exchange import exchange
from privorl.rules.mend.repair import repair
from privorl.rules.rule import Rule, breaches
from privorl.rules.syntax import quote

# Redrawing keeps the model's conditional distribution, which repair does not. This share of rows may take it.
REDRAWN_SHARE = 0.5
# A rule's share of broken rows counts so many rows that kept it, or the first few rows would decide it.
PRIOR_ROWS = 8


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


class _Outcome(NamedTuple):
    again: np.ndarray
    changed: np.ndarray
    # A declared rule is still broken.
    failed: np.ndarray


class _Stage:
    """A point at which rows are checked. `rules` are checked there, and repair respects `respected`."""

    def __init__(self, rules: list[Rule], respected: list[Rule], new_state: bool) -> None:
        self.rules, self.respected, self.new_state = rules, respected, new_state
        # The rows that came by, and those of them that broke each rule.
        self.seen, self.broken = 0, np.zeros(len(rules))


class Mender:
    """A state is checked as soon as it is drawn, since the rest of its row is then drawn from it.

    With `separate`, what happens to a row never depends on other rows. With `rewards_first`, a rule that
    ties the reward to an action is mended by the reward, since changed actions would blur people's habits.
    """

    def __init__(
        self,
        layout: Layout,
        found: Sequence[Rule],
        spreads: Sequence[Spread],
        clock: Clock | None,
        uniform: Uniform,
        *,
        episodic: bool,
        separate: bool,
        rewards_first: bool = False,
    ) -> None:
        self.clock, self.uniform, self.episodic, self.separate = clock, uniform, episodic, separate
        form = self.form = RowFormat(layout)
        self.candidates = Candidates(form, spreads, clock, uniform)
        self.declared = declared_rules(layout)
        rules = [*self.declared, *found]

        tied = {p for rule in rules if form.reward in (read := form.read_by(rule.tree)) for p in read}
        self._kept_actions = [
            p for p in range(form.action.start, form.action.stop) if p in tied and rewards_first
        ]

        # A first state comes with its time. A later one also has the static values of the row before.
        known = np.zeros(form.width, bool)
        known[form.state] = known[form.time] = True
        on_start = [rule for rule in rules if known[form.read_by(rule.tree)].all()]
        on_state = [rule for rule in rules if (known | form.static)[form.read_by(rule.tree)].all()]
        on_row = [rule for rule in rules if rule in self.declared or rule not in on_start]
        self._start = _Stage(on_start, on_start, new_state=True)
        self._state = _Stage(on_state, on_state, new_state=True)
        self._row = _Stage(on_row, rules, new_state=False)

        # Rounding by the table's writer could break a declared rule, so these are rounded before the check.
        rounded = {form.places[name] for rule in self.declared for name in rule.columns}
        if separate and layout.table:
            # Given rows keep all their digits, so the table's writer rounds nothing.
            rounded |= {place for place, column in enumerate(layout.columns) if not column.clock}
        self._rounded = [i for i, c in enumerate(layout.columns) if i in rounded and c.kind == "number"]
        self._redrawable = set(filter(self._may_redraw, rules))
        self._unmet: Counter[str] = Counter()

    def error(self) -> UnmetRuleError:
        return UnmetRuleError(
            f"The rule {quote(self._unmet.most_common(1)[0][0])} cannot be met: next to no row that the "
            "model draws keeps it or can be mended, within the columns' bounds and the other rules."
        )

    def start(self, states: np.ndarray, patient: bool, rows_after: int) -> tuple[np.ndarray, np.ndarray]:
        """The first states, mended, and which of them to draw again if `patient`."""
        form, clock, count = self.form, self.clock, len(states)
        rows, costs = form.blank(count), np.full((count, form.width), FIXED)
        rows[:, form.state], costs[:, form.state] = states, 1
        costs[:, form.static] *= BUILT_UPON
        outside = np.zeros(count, bool)
        if clock:
            outside = patient & ~clock.grid.within(rows[:, clock.start])
            rows[:, form.time], costs[:, form.time] = (
                clock.begin(rows[:, clock.start], rows_after),
                LAST_RESORT,
            )
        draft = Draft(rows, form.blank(count), costs, np.ones((count, 3), bool))
        outcome = self._settle(self._start, draft, np.full(count, patient), ~outside)
        if clock:
            rows[:, clock.start] = rows[:, form.time]
            if self.episodic:
                rows[:, clock.gap] = 0
        return rows[:, form.state], outcome.again | outside | (outcome.failed & patient)

    def row_costs(self, first: np.ndarray) -> np.ndarray:
        """For whole rows, of which some are the `first` of their episodes."""
        form = self.form
        costs = np.ones((len(first), form.width))
        costs[:, form.state], costs[:, form.time] = BUILT_UPON, FIXED
        costs[:, self._kept_actions] = BUILT_UPON**0.5
        # A static action is drawn in the first row.
        fixed = np.tile(form.static, (len(first), 1))
        fixed[first, form.action] = False
        return np.where(fixed, FIXED, costs)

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
        form, clock, rows = self.form, self.clock, draft.rows
        # A real person's row is all fixed, and need not keep the rules.
        row = self._settle(self._row, draft, patient, wanted=(draft.costs != FIXED).any(1))

        following[:, form.static] = rows[:, form.static]
        costs = np.full((len(rows), form.width), FIXED)
        costs[:, form.state] = 1
        costs[:, form.static] = FIXED
        if clock:
            past_last = np.isinf(following[:, form.time])
            following[past_last, form.time] = rows[past_last, form.time] + following[past_last, clock.gap]
            costs[~past_last, form.time] = LAST_RESORT
        # A final state is in no row, so it is mended if it can be, and decides nothing.
        going = rows[:, form.end] == (CONTINUES if self.episodic else TRUNCATES)
        going &= form.layout.max_steps != 1
        next_draft, wanted = Draft(following, rows, costs, draft.endings), ~row.again & ~row.failed
        state = self._settle(self._state, next_draft, patient & going, wanted, counted=going)
        if clock:
            following[:, clock.gap] = following[:, form.time] - rows[:, form.time]

        stuck = state.failed & going
        again = row.again | state.again | (patient & (row.failed | stuck))
        return Verdict(
            rows, following, again, row.changed | state.changed, row.failed & ~again, stuck & ~again
        )

    def _settle(
        self,
        stage: _Stage,
        draft: Draft,
        patient: np.ndarray,
        wanted: np.ndarray,
        counted: np.ndarray | bool = True,
    ) -> _Outcome:
        """Mends the `wanted` rows in place. Only the `counted` ones bear on other rows, or on the error."""
        form, rows = self.form, draft.rows
        exchanged, failed = np.zeros((2, len(rows)), bool)
        self._round(stage, draft)
        if not stage.rules:
            return _Outcome(failed.copy(), exchanged, failed)
        broken = breaches(stage.rules, form.named(rows, draft.before)).T & wanted[:, None]
        if broken.any() and not self.separate:
            free = (draft.costs < LAST_RESORT) & (wanted & counted)[:, None]
            free[:, form.state] &= stage.new_state
            free[:, self._kept_actions] = False
            exchanged = exchange(draft, stage.rules, broken, free, form, self.uniform)
        again = patient & broken[:, self._worth_redrawing(stage, broken[wanted & counted])].any(1)
        repaired = broken.any(1) & ~again
        if repaired.any():
            declared = [rule for rule in stage.respected if rule in self.declared]
            found = [rule for rule in stage.respected if rule not in self.declared]
            rows[repaired] = repair(draft[repaired], declared, found, self.candidates)
            unmet = breaches(declared, form.named(rows, draft.before)) & repaired
            self._unmet.update(
                {r.text: int(n) for r, n in zip(declared, (unmet & counted).sum(1), strict=True)}
            )
            failed = unmet.any(0)
        return _Outcome(again, repaired | exchanged, failed)

    def _round(self, stage: _Stage, draft: Draft) -> None:
        """The values that were just drawn."""
        for place in self._rounded:
            if stage.new_state or place >= self.form.state.stop:
                fresh = (draft.costs[:, place] != FIXED) & (draft.rows[:, place] != draft.before[:, place])
                draft.rows[fresh, place] = self.candidates.rounded(place, draft.rows[fresh, place])

    def _worth_redrawing(self, stage: _Stage, broken: np.ndarray) -> np.ndarray:
        """The numbers of the rules that are least often broken, as far as REDRAWN_SHARE allows."""
        if not self.separate:
            stage.seen, stage.broken = stage.seen + len(broken), stage.broken + broken.sum(0)
        allowed = [rule in self._redrawable for rule in stage.rules]
        shares = np.where(allowed, stage.broken / (stage.seen + PRIOR_ROWS), np.inf)
        order = np.argsort(shares, kind="stable")
        return order[np.cumsum(shares[order]) <= REDRAWN_SHARE]

    def _may_redraw(self, rule: Rule) -> bool:
        places, columns = self.form.read_by(rule.tree), self.form.layout.columns
        read = [columns[place] for place in places if place < len(columns)]
        if rule in self.declared:
            # Drawn numbers never meet an equation, so it is solved at once.
            return rule.tree.op != "==" or all(column.kind == "category" for column in read)
        # The data keeps a found rule, so the model's averages are already those of rows that keep it.
        # Redrawing would shift them all, and is left for where repair would have to guess among categories.
        return len(places) == 1 and any(len(column.values) > 2 for column in read)
