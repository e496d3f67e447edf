"""Mends rows that break a rule, by the smallest moves of single values that a greedy search finds."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from privorl.data.rows import Rows
from privorl.data.times import DAY
from privorl.model.encoding import Encoding
from privorl.model.random import Random
from privorl.rules import Node, Rule, breaches, evaluate
from privorl.rules.scope import COMPARISONS
from privorl.sampling.clock import Clock
from privorl.sampling.rows import Draft, RowFormat, present

# A value that costs this much moves only for a declared rule.
LAST_RESORT = 1e6
# The added cost of a value outside a column's estimated bounds.
UNSEEN = 10.0
PASSES, SECANT_STEPS = 3, 8
CANDIDATES_AT_ONCE = 32


class Repair:
    def __init__(self, encoding: Encoding, form: RowFormat, clock: Clock | None, random: Random) -> None:
        self.form, self.clock, self.random = form, clock, random
        self.columns, self.scales = encoding.layout.columns, encoding.scales
        entries = encoding.layout.table.entries if encoding.layout.table else {}
        self.dates = {form.places[name] for name, entry in entries.items() if entry.type == "date"}

    def __call__(self, draft: Draft, declared: Sequence[Rule], found: Sequence[Rule]) -> np.ndarray:
        """The rows, none of them worse. No declared rule is broken for the sake of a found one."""
        if declared:
            draft = replace(draft, rows=self._mend(draft, declared, (), strict=True))
        if not found:
            return draft.rows
        costs = np.where(draft.costs < LAST_RESORT, draft.costs, np.inf)
        return self._mend(replace(draft, costs=costs), declared, found, strict=False)

    def rounded(self, place: int, values: np.ndarray) -> np.ndarray:
        """With the digits that a table shows."""
        scale = self.scales[place]
        unit = self._unit(place, np.minimum(abs(values), scale.high - scale.low))
        return np.clip(_multiples(values, unit), *self._bounds(place, strict=True))

    def _mend(
        self, draft: Draft, declared: Sequence[Rule], found: Sequence[Rule], strict: bool
    ) -> np.ndarray:
        weights = dict.fromkeys(found, 1) | dict.fromkeys(declared, 1 + len(found))
        mended = replace(draft, rows=draft.rows.copy())
        # A rule with few columns has little choice, so the others make way for it.
        order = sorted(weights, key=lambda rule: len(self.form.read_by(rule.tree)))
        named = self.form.named(draft.rows, draft.before)
        broken, reads = breaches(order, named), [self.form.read_by(rule.tree) for rule in order]
        prices = np.array([weights[rule] for rule in order])
        old = prices @ broken
        tried = np.ones(len(draft.rows), bool)
        for _ in range(PASSES):
            changed = np.zeros_like(tried)
            for n, rule in enumerate(order):
                at = np.flatnonzero(tried)
                for _ in reads[n]:
                    if not len(at := at[broken[n, at]]):
                        break
                    mended.rows[at], places = self._move(mended[at], rule, weights, strict)
                    at, moved = at[places >= 0], set(places.tolist())
                    changed[at], named = True, self.form.named(mended.rows[at], mended.before[at])
                    stale = np.flatnonzero([not moved.isdisjoint(read) for read in reads])
                    broken[stale[:, None], at] = breaches((order[i] for i in stale), named)
            if not (tried := changed).any():
                break
        return np.where((prices @ broken < old)[:, None], mended.rows, draft.rows)

    def _move(
        self, draft: Draft, rule: Rule, weights: dict[Rule, int], strict: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Moves the one value that brings each row closest to the rule. Gives its place too, or else -1."""
        count, result = len(draft.rows), draft.rows.copy()
        places = np.full(count, -1)
        every, named = np.arange(count), self.form.named(draft.rows, draft.before)
        # By distance from the rule, then by the other rules that the move breaks, then by its cost.
        best = np.stack([np.zeros(count), np.full(count, -np.inf), _distance(rule.tree, named)])
        for place in self.form.read_by(rule.tree):
            if np.isinf(draft.costs[:, place]).all():
                continue
            others = {
                r: w for r, w in weights.items() if r is not rule and place in self.form.read_by(r.tree)
            }
            looks_back = any(r.uses_previous for r in (rule, *others))
            present_harm = _penalty(others, named)
            candidates = self._candidates(draft, rule, place, strict)
            while some := list(itertools.islice(candidates, CANDIDATES_AT_ONCE)):
                values, moves = (np.stack(part) for part in zip(*some, strict=True))
                rows = _tiled(draft.rows, len(values))
                rows[:, place] = values.ravel()
                trial = self.form.named(rows, _tiled(draft.before, len(values)) if looks_back else None)
                costs = (moves + 1e-9) * draft.costs[:, place]
                harm = _penalty(others, trial).reshape(-1, count) - present_harm
                distances = _distance(rule.tree, trial).reshape(-1, count)
                keys = np.stack([costs, harm, np.where(np.isfinite(costs), distances, np.inf)])
                keys = np.concatenate([best[:, None], keys], 1)
                chosen = np.lexsort(keys, axis=0)[0]
                best, better = keys[:, chosen, every], chosen > 0
                result[better], places[better] = draft.rows[better], place
                result[better, place] = values[chosen - 1, every][better]
        return result, places

    def _candidates(
        self, draft: Draft, rule: Rule, place: int, strict: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A value for each row, and how far off it is. That is not finite where the row cannot have it."""
        x, form = draft.rows[:, place], self.form
        if place == form.end:
            for end, possible in enumerate(draft.endings.T):
                yield np.full(len(x), end), np.where(possible, 1 + end / 10, np.inf)
            return
        nodes = [node for node in present(rule.tree) if place in form.read_by(node)]
        if place == form.time:
            assert self.clock is not None
            grid, usual = self.clock.declared, self.scales[self.clock.gap].deviation
            for root in self._roots(draft, nodes, place, x, usual):
                for offset in (0, -1, 1):
                    times = grid.snap(grid.at(grid.index(root) + offset))
                    yield times, np.where(times <= draft.before[:, place], np.inf, abs(times - x) / usual)
            return
        column, scale = self.columns[place], self.scales[place]
        blanks = any(node.op == "missing" for node in nodes)
        if blanks and column.missing:
            yield np.full(len(x), np.nan), np.ones(len(x))
        # A missing value is filled in only where the rule asks for one.
        moves = np.where(np.isnan(x) & (not blanks), np.inf, 1.0)
        if column.kind == "category":
            for code in range(len(column.values)):
                # No category is nearer than another, so chance decides.
                yield np.full(len(x), code), moves + self.random.uniform(len(x)).cpu().numpy()
            return
        x = np.where(np.isnan(x), np.sinh(scale.mean) * scale.knee if scale.knee else scale.mean, x)
        usual = scale.deviation * scale.change * (np.hypot(x, scale.knee) if scale.knee else 1)
        low, high = self._bounds(place, strict)
        for root in itertools.chain([x] * blanks, self._roots(draft, nodes, place, x, usual)):
            root = np.clip(root, low, high)
            size = np.maximum(abs(root), np.minimum(abs(x), usual))
            unit = self._unit(place, np.minimum(size, scale.high - scale.low))
            near = [_multiples(root + offset * unit, unit) for offset in (0, -1, 1)]
            if column.kind != "integer" and column.decimals is None and place not in self.dates:
                # An equation may need more digits.
                near += [_multiples(root, 1e-7 * self._unit(place, size)), root]
            beyond = (not strict) * UNSEEN * ((root < scale.low) | (root > scale.high))
            for values in near:
                values = np.clip(values, low, high)
                values = values if column.decimals is None else values.round(column.decimals)
                yield values, moves * (abs(root - x) / usual + beyond)

    def _roots(
        self, draft: Draft, nodes: list[Node], place: int, x: np.ndarray, usual: np.ndarray | float
    ) -> Iterator[np.ndarray]:
        """For each comparison, the value at which its sides are equal, by the secant method."""
        rows = draft.rows.copy()
        whole = place == self.form.time or self.columns[place].kind == "integer"

        def excess(node: Node, values: np.ndarray) -> np.ndarray:
            rows[:, place] = values
            return evaluate(node, self.form.named(rows, draft.before))

        for difference in _differences(nodes):
            a, b = x + (1 if whole else usual / 100), x
            at_a, at_b = excess(difference, a), excess(difference, b)
            for _ in range(SECANT_STEPS):
                with np.errstate(all="ignore"):
                    step = at_b * (b - a) / (at_b - at_a)
                step = np.where(np.isfinite(step) & (abs(step) > 1e-15 * (abs(b) + abs(x))), step, 0)
                if not step.any():
                    break
                a, at_a, b = b, at_b, np.clip(b - step, -(2.0**62), 2.0**62)
                at_b = excess(difference, b)
            yield b

    def _bounds(self, place: int, strict: bool) -> tuple[float, float]:
        """A declared rule may take a value beyond the estimated bounds, as far as the declared ones."""
        column, scale = self.columns[place], self.scales[place]
        low = -np.inf if column.low is None else column.low
        high = np.inf if column.high is None else column.high
        if strict:
            return low, high
        # The bounds of a column with few values are its common ones, and a found rule may need a rare one.
        room = 0 if scale.continuous or scale.knee else np.floor(scale.deviation)
        least = max(scale.low - room, 0 if scale.low >= 0 else -np.inf)
        return max(low, least), min(high, scale.high + room)

    def _unit(self, place: int, size: np.ndarray) -> np.ndarray:
        if self.columns[place].kind == "integer":
            return np.ones(len(size))
        if (decimals := self.columns[place].decimals) is not None:
            return np.full(len(size), 10.0**-decimals)
        if place in self.dates:
            return np.full(len(size), 1 / DAY)
        return 10.0 ** np.clip(np.floor(np.log10(np.where(size > 0, size, 1))) - 5, -200, 0)


def _tiled(rows: np.ndarray, times: int) -> np.ndarray:
    """Rules read a column at a time, so each lies together in memory."""
    return np.tile(rows.T, times).T


def _multiples(values: np.ndarray, unit: np.ndarray) -> np.ndarray:
    # A tenth is not exact, and ten is.
    per_one = np.rint(1 / unit)
    return np.rint(values * per_one) / per_one + 0.0


def _differences(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.op in (*COMPARISONS, "in"):
            yield from (Node("-", (node.args[0], other)) for other in node.args[1:])
    # A number may itself stand for true or false.
    flags = [arg for node in nodes if node.op in ("and", "or", "not", "if") for arg in node.args] + nodes[:1]
    yield from (node for node in nodes if node.op == "column" and node in flags)


def _penalty(weights: dict[Rule, int], rows: Rows) -> np.ndarray:
    return np.fromiter(weights.values(), float) @ breaches(weights, rows)


def _distance(tree: Node, rows: Rows, wanted: bool = True) -> np.ndarray:
    """0 where a condition is as wanted or unknown. Else about 1 for each part that has to change."""
    if tree.op in ("not", "derived"):
        return _distance(tree.args[0], rows, wanted != (tree.op == "not"))
    if tree.op in ("and", "or"):
        parts = [_distance(arg, rows, wanted) for arg in tree.args]
        return np.sum(parts, 0) if wanted == (tree.op == "and") else np.min(parts, 0)
    wrong = evaluate(Node("not", (tree,)), rows) == wanted
    if tree.op not in COMPARISONS or any(arg.kind in ("label", "text") for arg in tree.args):
        return wrong.astype(float)
    apart = np.nan_to_num(abs(evaluate(Node("-", tree.args), rows)))
    return wrong * (1 + np.log1p(apart) / 1000)
