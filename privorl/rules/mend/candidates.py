"""The values that one place of a row might move to, so that the row keeps a rule."""

from collections.abc import Iterator, Sequence

import numpy as np

from privorl.data.times import DAY
from privorl.rules.evaluation import evaluate
from privorl.rules.mend.clock import Clock
from privorl.rules.mend.draft import Draft, RowFormat, Spread, Uniform, in_own_row
from privorl.rules.rule import Rule
from privorl.rules.scope import COMPARISONS
from privorl.rules.syntax import Node

# The added length of a move to a value outside a column's estimated bounds.
UNSEEN = 10.0
SECANT_STEPS = 8
# A value for each row, and the length of the move in usual changes. That is not finite where it is forbidden.
Candidate = tuple[np.ndarray, np.ndarray]


class Candidates:
    def __init__(
        self, form: RowFormat, spreads: Sequence[Spread], clock: Clock | None, uniform: Uniform
    ) -> None:
        self.form, self.spreads, self.clock, self.uniform = form, spreads, clock, uniform
        self.columns = form.layout.columns
        entries = form.layout.table.entries if form.layout.table else {}
        self.dates = {form.places[name] for name, entry in entries.items() if entry.type == "date"}

    def __call__(self, draft: Draft, rule: Rule, place: int, declared: bool) -> Iterator[Candidate]:
        form, now = self.form, draft.rows[:, place]
        if place == form.end:
            for end, possible in enumerate(draft.endings.T):
                # To go on is the least change, then to terminate.
                yield np.full(len(now), end), np.where(possible, 1 + end / 10, np.inf)
            return
        nodes = [node for node in in_own_row(rule.tree) if place in form.read_by(node)]
        if place == form.time:
            yield from self._times(draft, nodes)
            return
        asks_for_blanks = any(node.op == "missing" for node in nodes)
        if asks_for_blanks and self.columns[place].missing:
            yield np.full(len(now), np.nan), np.ones(len(now))
        found: Iterator[Candidate]
        if self.columns[place].kind == "category":
            # No category is nearer than another, so chance decides.
            codes = range(len(self.columns[place].values))
            found = ((np.full(len(now), code), 1 + self.uniform(len(now))) for code in codes)
        else:
            found = self._numbers(draft, nodes, place, declared, fill=asks_for_blanks)
        # A missing value is filled in only where the rule asks whether it is missing.
        stays_blank = np.isnan(now) & (not asks_for_blanks)
        for values, lengths in found:
            yield values, np.where(stays_blank, np.inf, lengths)

    def rounded(self, place: int, values: np.ndarray) -> np.ndarray:
        """With the digits that a table shows."""
        return np.clip(_multiples(values, self._last_digit(place, abs(values))), *self._bounds(place, True))

    def _times(self, draft: Draft, nodes: list[Node]) -> Iterator[Candidate]:
        """The grid's points around each root, if they are later than the row before."""
        assert self.clock is not None
        place, grid, usual = self.form.time, self.clock.declared, self.spreads[self.clock.gap].deviation
        now = draft.rows[:, place]
        for root in self._roots(draft, nodes, place, now, nudge=1):
            for offset in (0, -1, 1):
                times = grid.snap(grid.at(grid.index(root) + offset))
                yield times, np.where(times <= draft.before[:, place], np.inf, abs(times - now) / usual)

    def _numbers(
        self, draft: Draft, nodes: list[Node], place: int, declared: bool, fill: bool
    ) -> Iterator[Candidate]:
        """Each root as a table shows it, and its neighbours, since a strict inequality needs one of those."""
        column, spread = self.columns[place], self.spreads[place]
        now = np.where(np.isnan(draft.rows[:, place]), spread.centre, draft.rows[:, place])
        usual = spread.change * (np.hypot(now, spread.knee) if spread.knee else 1)
        low, high = self._bounds(place, declared)
        roots = self._roots(draft, nodes, place, now, nudge=1 if column.kind == "integer" else usual / 100)
        for root in [now, *roots] if fill else roots:
            root = np.clip(root, low, high)
            size = np.maximum(abs(root), np.minimum(abs(now), usual))
            unit = self._last_digit(place, size)
            near = [_multiples(root + offset * unit, unit) for offset in (0, -1, 1)]
            if column.kind != "integer" and column.decimals is None and place not in self.dates:
                # An equation may need more digits.
                near += [_multiples(root, 1e-7 * _sixth_digit(size)), root]
            length = abs(root - now) / usual
            if not declared:
                length += UNSEEN * ((root < spread.low) | (root > spread.high))
            for values in near:
                values = np.clip(values, low, high)
                yield (values if column.decimals is None else values.round(column.decimals)), length

    def _roots(
        self, draft: Draft, nodes: list[Node], place: int, start: np.ndarray, nudge: np.ndarray | float
    ) -> Iterator[np.ndarray]:
        """For each comparison, the value at which its sides are equal, by the secant method."""
        rows = draft.rows.copy()

        def at(values: np.ndarray, difference: Node) -> np.ndarray:
            rows[:, place] = values
            return evaluate(difference, self.form.named(rows, draft.before))

        for difference in _differences(nodes):
            a, b = start + nudge, start
            at_a, at_b = at(a, difference), at(b, difference)
            for _ in range(SECANT_STEPS):
                with np.errstate(all="ignore"):
                    step = at_b * (b - a) / (at_b - at_a)
                step = np.where(np.isfinite(step) & (abs(step) > 1e-15 * (abs(b) + abs(start))), step, 0)
                if not step.any():
                    break
                a, at_a, b = b, at_b, np.clip(b - step, -(2.0**62), 2.0**62)
                at_b = at(b, difference)
            yield b

    def _bounds(self, place: int, declared: bool) -> tuple[float, float]:
        """A declared rule may take a value beyond the estimated bounds, as far as the declared ones."""
        column, spread = self.columns[place], self.spreads[place]
        low = -np.inf if column.low is None else column.low
        high = np.inf if column.high is None else column.high
        if declared:
            return low, high
        # A column that was never seen below zero does not go there.
        least = max(spread.low - spread.room, 0 if spread.low >= 0 else -np.inf)
        return max(low, least), min(high, spread.high + spread.room)

    def _last_digit(self, place: int, size: np.ndarray) -> np.ndarray:
        """The worth of the last digit that a table shows, for values of about this size."""
        column, spread = self.columns[place], self.spreads[place]
        if column.kind == "integer":
            return np.ones(len(size))
        if column.decimals is not None:
            return np.full(len(size), 10.0**-column.decimals)
        if place in self.dates:
            return np.full(len(size), 1 / DAY)
        # A narrow column keeps its detail.
        return _sixth_digit(np.minimum(size, spread.high - spread.low))


def _sixth_digit(size: np.ndarray) -> np.ndarray:
    return 10.0 ** np.clip(np.floor(np.log10(np.where(size > 0, size, 1))) - 5, -200, 0)


def _multiples(values: np.ndarray, unit: np.ndarray) -> np.ndarray:
    # A tenth is not exact, and ten is.
    per_one = np.rint(1 / unit)
    return np.rint(values * per_one) / per_one + 0.0


def _differences(nodes: list[Node]) -> Iterator[Node]:
    """Expressions that are zero where a part of the rule turns from false to true. The rule is nodes[0]."""
    for node in nodes:
        if node.op in (*COMPARISONS, "in"):
            yield from (Node("-", (node.args[0], other)) for other in node.args[1:])
    # A number may itself stand for true or false.
    flags = [arg for node in nodes if node.op in ("and", "or", "not", "if") for arg in node.args] + nodes[:1]
    yield from (node for node in nodes if node.op == "column" and node in flags)
