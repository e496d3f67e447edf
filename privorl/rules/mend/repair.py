"""Mends rows that break a rule, by the smallest moves of single values that a greedy search finds."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from privorl.data.rows import Rows
from privorl.rules.evaluation import evaluate
from privorl.rules.mend.candidates import Candidates
from privorl.rules.mend.draft import FIXED, LAST_RESORT, Draft
from privorl.rules.rule import Rule, breaches
from privorl.rules.scope import COMPARISONS
from privorl.rules.syntax import Node

# A move for one rule may break another, so the rules are gone through this many times.
PASSES = 3
CANDIDATES_AT_ONCE = 32
# What it costs to break each rule.
Penalties = dict[Rule, int]


def repair(
    draft: Draft, declared: Sequence[Rule], found: Sequence[Rule], candidates: Candidates
) -> np.ndarray:
    """The rows, none of them worse. No declared rule is broken for the sake of a found one."""
    if declared:
        draft = replace(
            draft, rows=_Search(candidates, dict.fromkeys(declared, 1), declared=True).mend(draft)
        )
    if not found:
        return draft.rows
    penalties = dict.fromkeys(found, 1) | dict.fromkeys(declared, 1 + len(found))
    costs = np.where(draft.costs < LAST_RESORT, draft.costs, FIXED)
    return _Search(candidates, penalties, declared=False).mend(replace(draft, costs=costs))


class _Search:
    """For `declared` rules alone, values may leave their estimated bounds."""

    def __init__(self, candidates: Candidates, penalties: Penalties, declared: bool) -> None:
        self.candidates, self.penalties, self.declared = candidates, penalties, declared
        self.form = candidates.form
        self.reads = {rule: self.form.read_by(rule.tree) for rule in penalties}

    def mend(self, draft: Draft) -> np.ndarray:
        # A rule with few columns has little choice, so the others make way for it.
        rules = sorted(self.penalties, key=lambda rule: len(self.reads[rule]))
        penalties = np.array([self.penalties[rule] for rule in rules])
        broken = breaches(rules, self.form.named(draft.rows, draft.before))
        at_first, mended = penalties @ broken, replace(draft, rows=draft.rows.copy())
        # A row that did not change in one pass would not in the next.
        pending = np.arange(len(draft.rows))
        for _ in range(PASSES):
            changed = np.zeros(len(draft.rows), bool)
            for n, rule in enumerate(rules):
                at = pending
                # A rule may need a move for each value that it reads.
                for _ in self.reads[rule]:
                    if not len(at := at[broken[n, at]]):
                        break
                    mended.rows[at], places = self._move(mended[at], rule)
                    at, moved = at[places >= 0], set(places.tolist())
                    changed[at] = True
                    stale = np.flatnonzero([not moved.isdisjoint(self.reads[other]) for other in rules])
                    named = self.form.named(mended.rows[at], mended.before[at])
                    broken[stale[:, None], at] = breaches((rules[i] for i in stale), named)
            pending = np.flatnonzero(changed)
        return np.where((penalties @ broken < at_first)[:, None], mended.rows, draft.rows)

    def _move(self, draft: Draft, rule: Rule) -> tuple[np.ndarray, np.ndarray]:
        """Moves the one value that brings each row closest to the rule. Gives its place too, or else -1.

        Moves are ranked by the distance that is left, then by the other rules that they break, then by cost.
        """
        count, named = len(draft.rows), self.form.named(draft.rows, draft.before)
        result, places, every = draft.rows.copy(), np.full(count, -1), np.arange(count)
        # (cost, harm, distance) as np.lexsort takes them. To stay put wins over any move that gets no closer.
        best = np.stack([np.zeros(count), np.full(count, -np.inf), _distance(rule.tree, named)])
        for place in self.reads[rule]:
            if (draft.costs[:, place] == FIXED).all():
                continue
            others = {r: n for r, n in self.penalties.items() if r is not rule and place in self.reads[r]}
            looks_back = any(r.uses_previous for r in (rule, *others))
            penalty = _penalty(others, named)
            candidates = self.candidates(draft, rule, place, self.declared)
            while some := list(itertools.islice(candidates, CANDIDATES_AT_ONCE)):
                # These are (candidate, row).
                values, lengths = (np.stack(part) for part in zip(*some, strict=True))
                trial = self._with_values(draft, place, values, looks_back)
                costs = (lengths + 1e-9) * draft.costs[:, place]
                harm = _penalty(others, trial).reshape(-1, count) - penalty
                distances = np.where(
                    np.isfinite(costs), _distance(rule.tree, trial).reshape(-1, count), np.inf
                )
                # The best so far competes as candidate 0.
                keys = np.concatenate([best[:, None], np.stack([costs, harm, distances])], 1)
                chosen = np.lexsort(keys, axis=0)[0]
                best, better = keys[:, chosen, every], chosen > 0
                result[better], places[better] = draft.rows[better], place
                result[better, place] = values[chosen - 1, every][better]
        return result, places

    def _with_values(self, draft: Draft, place: int, values: np.ndarray, looks_back: bool) -> Rows:
        """A copy of all the rows for each candidate."""

        def copies(rows: np.ndarray) -> np.ndarray:
            # Rules read a column at a time, so each lies together in memory.
            return np.tile(rows.T, len(values)).T

        rows = copies(draft.rows)
        rows[:, place] = values.ravel()
        return self.form.named(rows, copies(draft.before) if looks_back else None)


def _penalty(penalties: Penalties, rows: Rows) -> np.ndarray:
    return np.fromiter(penalties.values(), float) @ breaches(penalties, rows)


def _distance(tree: Node, rows: Rows, wanted: bool = True) -> np.ndarray:
    """0 where a condition is as wanted or unknown. Else about 1 for each part that has to change."""
    if tree.op in ("not", "derived"):
        return _distance(tree.args[0], rows, not wanted if tree.op == "not" else wanted)
    if tree.op in ("and", "or"):
        parts = [_distance(arg, rows, wanted) for arg in tree.args]
        needs_all = wanted == (tree.op == "and")
        return np.sum(parts, 0) if needs_all else np.min(parts, 0)
    wrong = evaluate(Node("not", (tree,)), rows) == wanted
    if tree.op not in COMPARISONS or any(arg.kind in ("label", "text") for arg in tree.args):
        return wrong.astype(float)
    # A little more where the sides are further apart, so that a move that stops at a bound still counts.
    apart = np.nan_to_num(abs(evaluate(Node("-", tree.args), rows)))
    return wrong * (1 + np.log1p(apart) / 1000)
