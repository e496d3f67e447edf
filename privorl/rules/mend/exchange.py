"""Mends a forbidden combination by exchanging a category between two rows.

Redrawing or moving a value makes both categories of such a pair rarer than the model has them. An exchange
between rows with the same previous value keeps how often each category occurs, and each change of it.
"""

from collections.abc import Sequence

import numpy as np

from privorl.rules.mend.draft import Draft, RowFormat, Uniform
from privorl.rules.rule import Rule, breaches

# Each category is gone through this many times, and a broken row tries so many partners each time.
ROUNDS, PARTNERS = 2, 6


def exchange(
    draft: Draft,
    rules: Sequence[Rule],
    broken: np.ndarray,
    free: np.ndarray,
    form: RowFormat,
    uniform: Uniform,
) -> np.ndarray:
    """Changes the `free` values, and `broken` (row, rule) with them. Says which rows it changed."""
    # For each category, the numbers of the rules that read it.
    readers = {
        place: [n for n, rule in enumerate(rules) if place in form.read_by(rule.tree)]
        for place, column in enumerate(form.layout.columns)
        if column.kind == "category" and free[:, place].any()
    }
    # The category that changes most often is the one that the model is least sure of.
    steadiness = (draft.rows == draft.before).mean(0) + form.static
    # A rule on one column would only pass its breach on to the partner.
    joint = np.array([len(form.read_by(rule.tree)) > 1 for rule in rules])
    changed = np.zeros(len(draft.rows), bool)
    for place in sorted(readers, key=steadiness.__getitem__) * ROUNDS:
        own = readers[place]
        wrong = (broken[:, own] & joint[own]).any(1)
        if not wrong.any():
            continue
        able = free[:, place] & ~np.isnan(draft.rows[:, place])
        pairs = _pairs(draft, place, np.flatnonzero(able & wrong), np.flatnonzero(able & ~wrong), uniform)
        if not pairs.size:
            continue
        trial = draft[pairs.ravel()]
        trial.rows[:, place] = draft.rows[pairs[::-1].ravel(), place]
        named = form.named(trial.rows, trial.before)
        # These are (side, pair, rule), where side 0 is the broken row.
        after = breaches((rules[n] for n in own), named).T.reshape(*pairs.shape, -1)
        before = broken[:, own][pairs]
        harms, helps = (after & ~before).any((0, 2)), (before[0] & ~after[0]).any(1)
        good = np.flatnonzero(helps & ~harms)
        # No row is in two exchanges.
        for side in pairs:
            good = good[np.unique(side[good], return_index=True)[1]]
        pairs = pairs[:, good]
        draft.rows[pairs, place] = draft.rows[pairs[::-1], place]
        broken[pairs[..., None], own], changed[pairs] = after[:, good], True
    return changed


def _pairs(draft: Draft, place: int, wrong: np.ndarray, others: np.ndarray, uniform: Uniform) -> np.ndarray:
    """(2, pair): wrong rows, and for each a few others with its previous value and another present one."""
    values, earlier = draft.rows[:, place], np.nan_to_num(draft.before[:, place], nan=-2)
    # Sorted by these keys, rows with one previous value form a block, with a run for each present value.
    span = np.nanmax(values, initial=0) + 2
    keys = earlier * span + values
    others = others[np.argsort(keys[others], kind="stable")]
    ordered, wrong = keys[others], np.repeat(wrong, PARTNERS)
    first, last = (np.searchsorted(ordered, (earlier[wrong] + step) * span - 0.5) for step in (0, 1))
    same, past = (np.searchsorted(ordered, keys[wrong], side) for side in ("left", "right"))
    # A partner is drawn from the block [first, last), skipping the row's own run [same, past).
    choices = last - first - (past - same)
    at = first + (uniform(len(wrong)) * choices).astype(np.int64)
    at += (at >= same) * (past - same)
    return np.stack([wrong[choices > 0], others[at[choices > 0]]])
