"""Where the episodes of a flat file end.

Cutting one episode in two would let it count twice, and so weaken the guarantee. Where the flags allow
several readings, the likeliest is returned together with the doubt.
"""

from typing import NamedTuple

import numpy as np

from privorl.errors import InputError

MEANINGS = {
    "flags": "every terminal or timeout flag ends an episode",
    "runs": "a run of terminal flags ends one episode, as does a timeout",
    "timeouts": "only timeouts end episodes",
    "jumps": "an episode ends wherever the next observation is not the next row's observation",
    "rows": "every row is an episode of its own",
    "single": "the whole file is one episode",
}


class Signals(NamedTuple):
    """A flag for each row."""

    terminals: np.ndarray
    timeouts: np.ndarray
    # Whether a row's next observation is the next row's observation. None without next observations.
    follows: np.ndarray | None


class Reading(NamedTuple):
    last: np.ndarray  # True on each episode's last row
    note: str
    doubt: str | None = None


def check_ends(ends: str | int | None) -> str | None:
    if ends is None:
        return None
    text, rules = str(ends), ", ".join(MEANINGS)
    if text not in MEANINGS and not (text.isdecimal() and len(text) < 12 and int(text) > 0):
        raise InputError(f'--ends cannot be "{text}". Use {rules} or the steps in every episode.')
    return text


def apply_rule(ends: str, signals: Signals, place: str) -> Reading:
    terminals, timeouts, follows = signals
    if ends == "flags":
        last = terminals | timeouts
    elif ends == "runs":
        last = (terminals | timeouts) & ~_repeated(signals)
    elif ends == "timeouts":
        last = timeouts.copy()
    elif ends == "jumps":
        if follows is None:
            raise InputError(
                f"{place} has no next observations, which --ends jumps needs. Choose another rule."
            )
        last = ~follows
    elif ends in ("rows", "single"):
        last = np.full(len(terminals), ends == "rows")
    else:
        if len(terminals) % int(ends):
            raise InputError(
                f"{place}: {len(terminals):,} rows are not whole episodes of {ends}. Check --ends."
            )
        last = np.zeros(len(terminals), bool)
        last[int(ends) - 1 :: int(ends)] = True
    last[-1] = True
    meaning = MEANINGS.get(ends, f"every episode has {ends} steps")
    return Reading(last, f"Read as --ends {ends}: {meaning}.")


def decide(signals: Signals, place: str) -> Reading:
    terminals, timeouts, follows = signals
    flagged = terminals | timeouts

    if flagged.all():
        return apply_rule("flags", signals, place)
    if not flagged.any():
        cause, options = "no flag marks the end of an episode.", ("N", "rows", "single")
        if follows is None:
            return _doubted(apply_rule("single", signals, place), place, cause, *options)
        return _doubted(apply_rule("jumps", signals, place), place, cause, "jumps", *options)

    reading = _read_flags(signals, place)
    if follows is not None and (jumps := np.count_nonzero(~follows[:-1] & ~flagged[:-1])):
        cause = (
            f"{jumps:,} row(s) have no end flag, yet the next row does not carry on from their next "
            "observation. Flags are missing, or the rows are shuffled and can only be protected as "
            "transitions."
        )
        return _doubted(reading, place, cause, "jumps", "flags")
    return reading


def _doubted(reading: Reading, place: str, cause: str, *options: str) -> Reading:
    choices = "; ".join(f"--ends {o} if {MEANINGS.get(o, 'every episode has N steps')}" for o in options)
    return reading._replace(doubt=f"{place}: {cause} Pass {choices}.")


def _read_flags(signals: Signals, place: str) -> Reading:
    terminals, timeouts, follows = signals
    repeated = _repeated(signals)
    inner = (terminals & ~timeouts)[:-1]
    runs_on = follows is not None and inner.any() and follows[:-1][inner].all()
    cuts = np.flatnonzero(timeouts)
    goals = "timeouts" if len(cuts) else "single"
    # A time limit that comes at fixed intervals was not restarted by the terminal flags in between.
    regular = len(cuts) > 1 and np.ptp(np.diff(cuts)) == 0 and abs(cuts[0] + 1 - (cuts[1] - cuts[0])) <= 1

    if not repeated.any():
        reading = apply_rule("flags", signals, place)
        if runs_on and not len(cuts):
            cause = (
                "the next observations run on through every terminal flag, so the flags may only mark goals."
            )
            return _doubted(reading, place, cause, "flags", goals)
        rows = np.flatnonzero(reading.last)
        if regular and len(cuts) > 2 and np.ptp(np.diff(rows, prepend=-1)[timeouts[rows]]) > 1:
            cause = (
                "timeouts come at fixed intervals whatever the terminal flags, so those may only mark goals."
            )
            return _doubted(reading, place, cause, "flags", goals)
        return reading

    if follows is not None and not runs_on and (follows | terminals | timeouts)[:-1].all():
        last = timeouts | (terminals & ~follows)
        last[-1] = True
        return Reading(last, "A terminal flag ends an episode unless the next row carries on from it.")

    # Where a timeout closes each run's episode, the terminal flags mark a state and end nothing.
    run_ends = np.flatnonzero(terminals & ~repeated)
    stretches = np.searchsorted(cuts, run_ends)
    one_run_each = stretches[-1] < len(cuts) and (np.diff(stretches) > 0).all()
    if one_run_each or (regular and (len(cuts) > 2 or timeouts[-1])):
        return apply_rule("timeouts", signals, place)
    cause = (
        f"{np.count_nonzero(repeated):,} of {np.count_nonzero(terminals):,} terminal flags come right after "
        "another. They may be one-step episodes, repeat one ending, or only mark goals."
    )
    return _doubted(apply_rule("runs", signals, place), place, cause, "flags", "runs", goals)


def _repeated(signals: Signals) -> np.ndarray:
    """The terminal flags that another follows with no timeout in between."""
    return signals.terminals & ~signals.timeouts & np.append(signals.terminals[1:], False)
