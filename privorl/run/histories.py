"""Real episodes as a model's input, and joined again with the steps that it drew after them."""

from dataclasses import replace

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout
from privorl.data.rows import episode_rows, row_steps
from privorl.errors import InputError
from privorl.rules import breaches, declared_rules


def shared_layout(model: Layout, given: Episodes) -> Layout:
    """The model's layout, with room for the given values. The model's categories keep their codes."""
    if (model.table is None) != (given.layout.table is None):
        kinds = ("arrays", "a table") if model.table is None else ("a table", "arrays")
        raise InputError(
            f"The run was made from {kinds[0]}, and --given is {kinds[1]}. Give data like the run's."
        )
    if model.table and given.layout.table and model.table.time_type != given.layout.table.time_type:
        raise InputError(
            "The times in --given are of another type than the run's. Write them as its data did."
        )
    widened = {}
    for role in "observations", "actions":
        ours, theirs = getattr(model, role), getattr(given.layout, role)
        if len(ours) != len(theirs):
            raise InputError(
                f"--given has {len(theirs)} columns of {role}, and the run has {len(ours)}. "
                "Give data like the run's."
            )
        columns = zip(ours, theirs, getattr(given, role).T, strict=True)
        widened[role] = tuple(_widened(*column, named=model.table is not None) for column in columns)
    return model.model_copy(update=widened | {"reward": _whole_if(model.reward, given.rewards)})


def _widened(ours: Column, theirs: Column, values: np.ndarray, named: bool) -> Column:
    if (named and ours.name != theirs.name) or (ours.kind == "category") != (theirs.kind == "category"):
        raise InputError(
            f'--given has the {theirs.kind} column "{theirs.name}" where the run has the {ours.kind} column '
            f'"{ours.name}". Give data like the run\'s, and read it with the same options.'
        )
    if np.isnan(values).any() and not ours.missing:
        raise InputError(f'--given has blanks in column "{ours.name}", and the run has none. Fill them in.')
    others = tuple(value for value in theirs.values if value not in ours.values)
    if others and not named:
        raise InputError(
            f'--given has values of "{theirs.name}" that the run does not know, such as {others[0]!r}.'
        )
    return _whole_if(ours, values).model_copy(update={"values": ours.values + others})


def _whole_if(column: Column, values: np.ndarray) -> Column:
    """A column that the run found to be whole would be rounded when written."""
    return (
        column.model_copy(update={"kind": "number"})
        if column.kind == "integer" and (values % 1 > 0).any()
        else column
    )


def with_given(given: Episodes, drawn: Episodes, going: np.ndarray) -> Episodes:
    """The given episodes, unchanged, each with the steps that were drawn after it.

    `drawn` has an episode for each one that is `going`, and starts with the model's view of the given steps.
    """
    # An episode that is not going takes no drawn step, so any drawn episode can fill its place.
    drawn = drawn.select(np.maximum(np.cumsum(going) - 1, 0))
    layout, lengths = given.layout, np.maximum(drawn.lengths * going, given.lengths)
    result = _spliced(given, drawn, lengths)
    # The model took a category that it does not know for a missing one, which meets any rule.
    if rules := declared_rules(layout):
        drawn_rows = row_steps(result) >= np.repeat(given.lengths, result.lengths)
        broken = breaches(rules, episode_rows(result)).any(0) & drawn_rows
        if broken.any():
            failed = np.logical_or.reduceat(broken, result.offsets[:-1])
            return _spliced(given, drawn, np.where(failed, given.lengths, lengths))
    return result


def _spliced(given: Episodes, drawn: Episodes, lengths: np.ndarray) -> Episodes:
    episode = np.repeat(np.arange(len(given)), lengths)
    step = np.arange(len(episode)) - (np.cumsum(lengths) - lengths)[episode]
    known, longer = given.lengths[episode], lengths > given.lengths
    theirs = given.offsets[episode] + np.minimum(step, known - 1)
    ours = np.minimum(drawn.offsets[episode] + step, drawn.steps - 1)
    real = step < known
    guessed = (step == known - 1) & (longer & ~given.has_final)[episode]

    def pick(name: str, kept: np.ndarray, columns: tuple[Column, ...]) -> np.ndarray:
        static = np.array([column.static for column in columns], bool)
        return np.where(kept[:, None] | static, getattr(given, name)[theirs], getattr(drawn, name)[ours])

    layout = given.layout
    observations = pick("observations", real, layout.observations)
    after = pick("next_observations", real & ~guessed, layout.observations)
    # A final observation that was given is the first state of what follows.
    inside = np.flatnonzero(step > 0)
    observations[inside] = np.where(real[inside, None], observations[inside], after[inside - 1])
    return replace(
        given,
        observations=observations,
        actions=pick("actions", real, layout.actions),
        rewards=np.where(real, given.rewards[theirs], drawn.rewards[ours]),
        next_observations=after,
        lengths=lengths,
        terminated=np.where(longer, drawn.terminated, given.terminated),
        has_final=given.has_final | longer,
    )
