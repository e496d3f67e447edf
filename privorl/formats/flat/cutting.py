"""Cuts a flat file's rows, once they are in order, into episodes."""

from typing import NamedTuple

import numpy as np

from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats.assembly import Arrays
from privorl.formats.flat.doubts import doubt_flags, doubt_runs
from privorl.formats.flat.ends import Signals, apply_rule, meaning
from privorl.formats.grouping import changes


class Cut(NamedTuple):
    # True on each episode's last row.
    last: np.ndarray
    # The terminal flags that count, if they are on a last row.
    terminals: np.ndarray
    words: str
    rule: str | None = None
    doubt: str | None = None


def by_marks(marks: Arrays, name: str, place: str) -> Cut:
    if "ids" in marks:
        last = changes(marks["ids"])
    else:
        last = np.append(marks["starts"][1:] if "starts" in marks else marks["ends"][:-1], True)
    if "person" in marks:
        last |= changes(marks["person"])
    flagged = marks.get("ends", False) | np.append(marks.get("starts", last & False)[1:], False)
    if (inside := np.flatnonzero(flagged & ~last)).size:
        raise InputError(
            f'{place}, row {inside[0]}: a start or end flag lies inside an episode of "{name}". Say which to '
            "leave out, with --names unread=ARRAY."
        )
    return Cut(last, marks["terminals"], f'marked by "{name}"')


def by_rule(
    marks: Arrays,
    name: str | None,
    follows: np.ndarray | None,
    observations: Arrays,
    default: str,
    options: Options,
    place: str,
) -> Cut:
    """`name` is that of the file's end flags, if it has any beside the terminal and timeout flags."""
    terminals, timeouts = marks["terminals"], marks["timeouts"]
    # End flags may be a mere copy of the terminal flags. One episode can change that, so both cases are read
    # by one rule, and differ only in what is refused.
    outright = name is not None and not np.array_equal(marks["ends"], terminals)
    if name:
        terminals, timeouts = terminals & marks["ends"], timeouts | (marks["ends"] & ~terminals)
    leaves = changes(marks["person"]) if "person" in marks else np.zeros(len(terminals), bool)
    signals = Signals(terminals, timeouts | leaves, follows)

    rule, doubt = str(options.ends or default), None
    last = apply_rule(rule, signals, place)
    if rule.isdecimal() and (leaves & ~last).any():
        raise InputError(f"{place}: a person's rows are not whole episodes of {rule}. Check --ends.")
    last |= leaves
    if outright and name and not np.array_equal(last, by_marks(marks, name, place).last):
        told = f"--ends {rule} cuts it otherwise. Leave that out"
        cause = told if options.ends else "a timeout lies inside one. Fix it"
        raise InputError(f'{place}: "{name}" marks its episodes, and {cause}.')
    if not (options.ends or outright):
        doubt = doubt_flags(signals, last, observations)
    # Beside a mask, the flags that end recordings may be mere terminal flags, which can repeat.
    if not options.ends and (either := marks.get("ends" if "masks" in marks else "dones")) is not None:
        doubt = doubt or doubt_runs(either, follows)

    words = meaning(rule)
    if name:
        words = f'marked by "{name}"' + ("" if rule == "flags" else f", where {words}")
    words += ", by --ends" if options.ends else ""
    # A mask says for each row whether the task has ended, even if the recording goes on.
    return Cut(last, marks.get("masks", terminals), words, rule, doubt.message(place) if doubt else None)


def for_transitions(cut: Cut, marks: Arrays) -> Cut:
    """Where a row is a whole transition and the unit, no other row decides whether it is terminal."""
    if cut.rule in ("timeouts", "single"):
        return cut._replace(terminals=cut.terminals & marks["timeouts"] & (cut.rule == "timeouts"))
    if cut.rule in (None, "runs", "restarts", "jumps") or (cut.rule == "flags" and "masks" in marks):
        return cut._replace(
            last=cut.last | cut.terminals, words=f"{cut.words}; each row keeps its terminal flag"
        )
    return cut
