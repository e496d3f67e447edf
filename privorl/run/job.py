"""Everything that can be refused is refused here, before any budget is spent."""

import math
import numbers
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from privorl.config import Config, make_config, named_data, read_about
from privorl.data.about import About
from privorl.data.declarations import with_bounds
from privorl.data.episodes import Episodes, concatenate, with_values_of
from privorl.data.layout import Column, Layout
from privorl.data.limits import MAX_STEPS, check_categories
from privorl.data.options import Options
from privorl.data.rows import with_own_times
from privorl.errors import InputError
from privorl.method.budget import check_tuning
from privorl.privacy.plan import Budget
from privorl.privacy.selection import public_layout
from privorl.privacy.units import unit_of
from privorl.release.label import CONTINUATION, LABEL, WEIGHTS, EarlierRelease
from privorl.release.verify import verify
from privorl.run.overlap import refuse_overlap, refuse_shared_people
from privorl.runtime.files import expanded, resolved
from privorl.runtime.progress import say
from privorl.sources import is_several, read
from privorl.tasks import DEFAULT_TASK, TASKS

SMALLEST_EPSILON, SMALLEST_DELTA = 0.01, 1e-300


@dataclass(frozen=True)
class Job:
    data: Episodes
    # The same as it was read, before --bounds and the level's view of time. Its fingerprint is the run's.
    read: Episodes
    # A path, an id or a task's name. None for data in memory.
    name: str | None
    public: Episodes | None
    public_names: tuple[str, ...]
    budget: Budget
    config: Config
    about: About = field(default_factory=About)
    earlier_releases: tuple[EarlierRelease, ...] = ()
    # The names of the files, where the data came in several.
    parts: tuple[str, ...] = ()

    @property
    def changed_cells(self) -> bool:
        return any(check.rows and check.kind in ("clamped", "changed") for check in self.data.checks)


def prepare(
    data: Any,
    level: str,
    eps: float,
    delta: float | None,
    public: Any,
    schema: Any,
    options: Options,
    config: Any,
    steps: int | None,
    among_sites: bool = False,
    bounds: str | None = None,
) -> Job:
    if not isinstance(eps, numbers.Real) or not float(eps) >= SMALLEST_EPSILON:
        raise InputError(f"--eps is {eps}. Give a number of at least {SMALLEST_EPSILON}, such as 1 or 10.")
    if delta is not None and not (isinstance(delta, numbers.Real) and SMALLEST_DELTA <= delta < 1):  # type: ignore[operator]
        raise InputError(
            f"--delta is {delta}. Give a number from {SMALLEST_DELTA} to far below 1, such as 1e-6."
        )
    check_whole("steps", steps, 1)
    settings, about = make_config(level, config, steps), read_about(config)
    check_tuning(settings)

    sources = _data_sets(public, replace(options, sensitive=False))
    named, named_public = named_data(config)
    sources = sources or named_public
    if data is None and (data := named) is None:
        data, sources = DEFAULT_TASK, sources or list(TASKS[DEFAULT_TASK].public)
        say(
            f"No DATA given, so this uses the built-in {data}, "
            f"with {', '.join(map(str, sources))} as public data."
        )

    options = replace(options, level=settings.level)
    episodes, about = _take_about(read(data, schema, options), about)
    # Notes quote the data, and a log must not even show whether there are any (rule 7).
    if episodes.layout.table and sys.stderr.isatty():
        for note in dict.fromkeys(
            [*episodes.notes, *(str(check) for check in episodes.checks if check.rows)]
        ):
            say(f"Note on the source (not private): {note}")
    for warning in episodes.warnings:
        say(f"Warning: {warning}")
    unit = unit_of(episodes, settings.level)
    if unit == "transition" and _copies_rows(episodes.layout):
        unit = "trajectory"
        say(
            "Note: the unit is the episode, since one row can shape all its transitions. To protect single "
            "transitions, take time, static and max_exceptions out of the schema."
        )
    if episodes.ambiguity and unit != "transition":
        raise InputError(episodes.ambiguity)
    delta = delta or (1e-8 if unit == "transition" else 1e-6)
    names = tuple(name_of(source) or "data in memory" for source in sources)
    releases = [earlier_release(source) for source in sources]
    earlier = tuple(dict.fromkeys(filter(None, releases)))
    parts = [
        _public(source, name, episodes, schema, options, synthetic=release is not None)
        for source, name, release in zip(sources, names, releases, strict=True)
    ]
    # Pre-training uses the chosen categories, so the sensitive data's lists never show. But other sites
    # choose values that this one may lack, and then its lists must not decide which public rows keep theirs.
    layout = with_values_of(public_layout(episodes.layout), parts) if among_sites else episodes.layout
    parts = [part.recode(layout) for part in parts]
    if len(earlier) == len(sources) > 0 and "public_rewards" not in settings.chosen:
        # An earlier release is of the same task, so its rewards are worth learning too.
        settings = settings.model_copy(update={"public_rewards": True})
    check_categories(episodes.layout)
    as_read, episodes = episodes, replace(episodes, layout=with_bounds(episodes.layout, bounds))
    if settings.level == "transition":
        episodes, parts = with_own_times(episodes), [with_own_times(part) for part in parts]
    budget = Budget(unit=unit, epsilon=float(eps), delta=float(delta))
    if math.isinf(eps):
        say("--eps inf trains without privacy. The result is for comparisons only, and cannot be published.")
    files = [name_of(part) for part in data] if is_several(data) else []
    joined, named_parts = (
        concatenate(parts) if parts else None,
        tuple(filter(None, files)) if all(files) else (),
    )
    return Job(episodes, as_read, name_of(data), joined, names, budget, settings, about, earlier, named_parts)


def _data_sets(public: Any, options: Options) -> list[Any]:
    """A list that `data` would take for one data set is one here too. Other dicts are a data set each."""
    if not isinstance(public, list | tuple):
        return [] if public is None else [public]
    if is_several(public) or any(isinstance(x, Episodes | str | os.PathLike) for x in public) or not public:
        return list(public)
    flat = all(isinstance(x, Mapping) and _holds_many(x, options) for x in public)
    return list(public) if flat else [public]


def _holds_many(arrays: Mapping[str, Any], options: Options) -> bool:
    try:
        return len(read(arrays, None, options)) > 1
    except InputError:
        return False


def earlier_release(source: Any) -> EarlierRelease | None:
    """For a run, its release or a file inside that. It has to verify, and to be private (rule 12)."""
    if not isinstance(source, str | os.PathLike) or not (path := resolved(source)).exists():
        return None
    folders = [path / "release", path, *list(path.parents)[:2]]
    if any((folder / CONTINUATION).exists() for folder in folders):
        raise InputError(f"{path} holds real episodes that `sample --given` continued. It is not public.")
    if not (release := next((f for f in folders if (f / LABEL).exists() or (f / WEIGHTS).exists()), None)):
        return None
    if (found := verify(release)).label is None or not found.ok or found.label.epsilon is None:
        raise InputError(
            f"{release} does not verify as a private release, so it cannot be --public. "
            + "; ".join(found.problems)
        )
    return EarlierRelease(**found.label.model_dump(include=set(EarlierRelease.model_fields)))


def _take_about(data: Episodes, given: About) -> tuple[Episodes, About]:
    """The settings' keys win over the schema's. Only the label keeps them, so a replaced one is gone."""
    schema = data.layout.table
    if schema is None or schema.about is None:
        return data, given
    layout = data.layout.model_copy(update={"table": schema.model_copy(update={"about": None})})
    return replace(data, layout=layout), schema.about.model_copy(update=given.model_dump(exclude_none=True))


def _copies_rows(layout: Layout) -> bool:
    """Whether one row of a table can reach every transition of its episode."""
    if layout.table is None or layout.max_steps == 1:
        return False
    return any(column.static for column in layout.columns) or bool(layout.table.max_exceptions)


def check_whole(option: str, value: Any, least: int, most: float = MAX_STEPS) -> None:
    if value is not None and not (isinstance(value, numbers.Integral) and least <= int(value) <= most):
        raise InputError(f"--{option} is {value}. Give a whole number from {least} to {most:,}.")


def name_of(source: Any) -> str | None:
    if not isinstance(source, str | os.PathLike):
        return None
    return str(resolved(source)) if expanded(source).exists() else os.fspath(source)


def _public(
    source: Any, name: str, sensitive: Episodes, schema: Any, options: Options, synthetic: bool
) -> Episodes:
    public = read(
        source,
        None if isinstance(source, Episodes) or not sensitive.layout.table else schema,
        replace(options, sensitive=False),
    )
    ours, theirs = sensitive.layout, public.layout
    for part in ("observations", "actions"):
        wanted, found = _shape(getattr(ours, part)), _shape(getattr(theirs, part))
        if wanted != found:
            raise InputError(
                f"The public data ({name}) has {len(found)} {part} columns, {sum(found)} of them "
                f"categories, but the sensitive data has {len(wanted)}, {sum(wanted)} of them categories. "
                "Give public data with the same columns in the same order, or leave out --public."
            )
    # A release numbers its people afresh, so its ids are nobody's.
    if not synthetic:
        refuse_shared_people(sensitive, public, name)
    public = replace(public, people=None, person_ids=None)
    refuse_overlap(sensitive, public.recode(ours), name)
    return public


def _shape(columns: Sequence[Column]) -> list[bool]:
    return [column.kind == "category" for column in columns]
