"""What many people's cells show of a column. A draft is public, so it rests on nothing that a few show."""

import re
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from privorl.errors import InputError
from privorl.formats.table import names, spellings
from privorl.formats.table.figures import Readings, scan_dates, scan_numbers
from privorl.formats.table.grid import Cells, Grid
from privorl.formats.table.labels import MAX_LABEL

# So many people must show a thing, such as a blank, before a draft does. So must a third of a tiny table.
QUORUM = 5
# How many rows are tried as dates before the whole column is.
_TRIAL = 20


class Voters:
    """The owners of the rows. Each has one vote, however many rows they have."""

    def __init__(self, owners: np.ndarray) -> None:
        self.owners, sizes = owners, np.bincount(owners)
        self.count, self.weights = len(sizes), 1 / sizes[owners]

    def show(self, rows: np.ndarray) -> bool:
        count = np.count_nonzero(np.bincount(self.owners[rows]))
        return bool(count >= QUORUM or 3 * count > self.count)

    def share(self, rows: np.ndarray) -> float:
        return float(self.weights[rows].sum() / self.count)


@dataclass(eq=False)
class Profile:
    name: str
    voters: Voters
    type: str = "number"
    missing: bool = False
    static: bool = False
    # Why the draft leaves the column out.
    omit: str | None = None
    is_flag: bool = False
    # A number for each row, or NaN.
    codes: np.ndarray = field(default_factory=lambda: np.zeros(0))
    # For a column of numbers or dates.
    figures: Readings | None = None

    @cached_property
    def words(self) -> set[str]:
        return set(names.words(self.name))

    @cached_property
    def _holders(self) -> pd.Series:
        """How many voters hold each value, the commonest first."""
        pairs = pd.DataFrame({"code": self.codes, "owner": self.voters.owners})
        return pairs.drop_duplicates().code.value_counts()

    def _outside(self, values: pd.Index) -> np.ndarray:
        return ~np.isnan(self.codes) & ~pd.Series(self.codes).isin(values).to_numpy()

    def has_at_most(self, count: int) -> bool:
        """Whether so many values are all that the column holds, but for a few people's."""
        return not self.voters.show(self._outside(self._holders.index[:count]))

    def is_mostly_rare(self, apart_from: int = 0) -> bool:
        """Whether most cells hold a value that few others do, apart from so many of the commonest."""
        common = self._holders.index[: max(apart_from, (self._holders >= QUORUM).sum())]
        return self.voters.share(self._outside(common)) > self.voters.share(~np.isnan(self.codes)) / 2


def profile_of(grid: Grid, name: str, voters: Voters) -> Profile:
    try:
        cells = grid.cells(name)
    except InputError:
        return Profile(name, voters, omit="it holds images, lists or other objects")
    profile, figures = Profile(name, voters), scan_numbers(grid, name)
    filled = ~figures.missing

    def fits(readings: Readings) -> bool:
        """A slip among many figures is a fault in the cell, and does not make a column of labels."""
        wrong = readings.unreadable
        return not voters.show(wrong) or voters.share(wrong) <= voters.share(filled) / 10

    trial = cells.codes[filled][:: 1 + filled.sum() // _TRIAL]
    if not fits(figures) and not np.isnan([spellings.date(cells.values[code]) for code in trial]).all():
        figures, profile.type = scan_dates(grid, name), "date"
    if fits(figures):
        profile.figures, profile.codes = figures, np.fmin(figures.first, figures.second)
    else:
        profile.type, filled = "category", ~cells.map(spellings.is_missing_label)
        labels = pd.factorize(np.array(cells.values, object))[0]
        profile.codes = np.where(filled, labels[cells.codes], np.nan)
    profile.missing = voters.show(~filled)
    profile.is_flag = voters.show(filled) and not voters.show(
        filled & np.isnan(cells.map(spellings.flag, float))
    )

    if not voters.show(filled):
        profile.omit = "it is empty, or nearly so"
    elif not voters.show(filled & cells.map(lambda cell: str(cell).casefold() not in ("true", "false"))):
        profile.type = "boolean"
    elif profile.type == "number":
        _refine_number(profile, cells)
    elif profile.type == "category":
        long = cells.map(lambda cell: len(str(cell)) > MAX_LABEL)
        if voters.show(long) or profile.is_mostly_rare(apart_from=30):
            profile.omit = "it looks like free text or an id"
    if names.is_personal(name):
        profile.omit = "it looks like a personal detail"
    return profile


def _refine_number(profile: Profile, cells: Cells) -> None:
    voters, values = profile.voters, np.nan_to_num(profile.codes)
    whole = not voters.show(values % 1 > 0)
    few = profile.has_at_most(5 if whole else 3) and not profile.is_mostly_rare()
    # A leading zero marks a code, such as a postal one.
    coded = voters.show(cells.map(lambda cell: bool(re.fullmatch(r"0\d+", str(cell)))))
    if few or coded or profile.is_flag:
        profile.type = "category"
    elif whole:
        profile.type = "integer"
    counters = {"rownames", "row", "unnamed", "index", "level"}
    if profile.words <= counters | names.ID and voters.share(np.diff(values, prepend=np.nan) == 1) > 0.5:
        profile.omit = "it numbers the rows"
