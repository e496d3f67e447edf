"""Between a column's own units and what the networks see: standard scores and classes."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from privorl.data.layout import Column
from privorl.model.encoding import Law, Scale
from privorl.model.projection import Projection

# No score is larger, whatever the data holds.
LARGEST_SCORE = 20.0
UNKNOWN = -1


class Codec:
    """Encodes some columns of an array, row by row. `changing` ones are encoded given the row before."""

    def __init__(
        self,
        columns: Sequence[Column],
        scales: Sequence[Scale],
        device: torch.device | str,
        changing: bool = False,
        laws: Sequence[Law] = (),
    ) -> None:
        self.width, self.changing = len(columns), changing
        used = [i for i, column in enumerate(columns) if not (changing and column.static)]
        self.numbers = [i for i in used if columns[i].kind != "category"]
        # Of the numbers, those that the diffusion draws.
        self.drawn = [n for n, i in enumerate(self.numbers) if scales[i].continuous]

        def per_number(values: list[float]) -> Tensor:
            return torch.tensor(values, dtype=torch.float64, device=device)[self.numbers]

        self.low, self.high = per_number([s.low for s in scales]), per_number([s.high for s in scales])
        self.mean, self.deviation = (
            per_number([s.mean for s in scales]),
            per_number([s.deviation for s in scales]),
        )
        # In single precision, the mean of such a column would be off by much of its deviation.
        self.narrow = bool((self.deviation < 1e-3 * self.mean.abs()).any())
        self.autoregression = per_number([s.carry if changing else 0 for s in scales]).float()
        self.change = per_number([s.change if changing else 1 for s in scales]).float()
        self.skewed = [n for n, i in enumerate(self.numbers) if scales[i].knee]
        self.asinh_scale = per_number([s.knee or 1 for s in scales])[self.skewed]
        self.whole = [n for n, i in enumerate(self.numbers) if columns[i].kind == "integer"]
        self.decimals = {i: places for i in self.numbers if (places := columns[i].decimals) is not None}

        variables = (v for i in used for v in _variables(i, columns[i], scales[i], changing, device))
        self.variables = [v for v in variables if v.size > 1 or not v.continuous]
        self.sizes = [v.size for v in self.variables]
        # A column gives way to a law as far as it is uncertain.
        slack = torch.zeros(self.width, dtype=torch.float64, device=device)
        slack[self.numbers] = self.deviation * self.change
        self.projection = Projection(laws, slack) if laws else None

    def _at(self, places: list[int]) -> Tensor:
        return constant(tuple(places), self.low.device)

    def scores(self, raw: Tensor) -> Tensor:
        """Standard scores of the number columns, with 0 for a missing value."""
        x = raw if len(self.numbers) == self.width else raw.index_select(-1, self._at(self.numbers))
        x = x.double() if self.narrow else x
        x = x.clamp(self.low.to(x.dtype), self.high.to(x.dtype))
        if self.skewed:
            skewed = self._at(self.skewed)
            x[..., skewed] = torch.asinh(x.index_select(-1, skewed) / self.asinh_scale.to(x.dtype))
        x = (x - self.mean.to(x.dtype)) / self.deviation.to(x.dtype)
        return x.float().nan_to_num_(0.0).clamp_(-LARGEST_SCORE, LARGEST_SCORE)

    def classes(self, raw: Tensor, before: Tensor | None = None) -> Tensor:
        result = raw.new_empty((*raw.shape[:-1], len(self.variables)), dtype=torch.long)
        for n, variable in enumerate(self.variables):
            result[..., n] = variable.classify(raw, before)
        return result

    def encode(self, raw: Tensor, before: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """What the diffusion should draw, which of that is known, and the classes."""
        values = self.scores(raw)
        if before is not None:
            values = ((values - self.autoregression * self.scores(before)) / self.change).clamp_(
                -LARGEST_SCORE, LARGEST_SCORE
            )
        known = ~raw.isnan()
        if len(self.drawn) < self.width:
            drawn = self._at(self.drawn)
            values, known = (
                values.index_select(-1, drawn),
                known.index_select(-1, self._at(self.numbers)[drawn]),
            )
        return values, known, self.classes(raw, before)

    def decode(self, values: Tensor, classes: Tensor, before: Tensor | None = None) -> Tensor:
        """Rows that are valid whatever the model drew. Static columns are copied from `before`."""
        x, numbers = values.nan_to_num(0.0), self._at(self.numbers)
        if len(self.drawn) < len(numbers):
            x = x.new_zeros((len(x), len(numbers))).index_copy_(1, self._at(self.drawn), x)
        if before is not None:
            x = x * self.change + self.autoregression * self.scores(before)
        x = x.double() * self.deviation + self.mean
        if len(skewed := self._at(self.skewed)):
            x[:, skewed] = torch.sinh(x[:, skewed]) * self.asinh_scale
        if len(whole := self._at(self.whole)):
            x[:, whole] = x[:, whole].round()
        raw = x.clamp_(self.low, self.high)
        if len(numbers) < self.width:
            raw = x.new_zeros((len(x), self.width)) if before is None else before.clone()
            raw[:, numbers] = x
        if self.projection:
            raw[:, numbers] = self.projection(raw)[:, numbers].clamp(self.low, self.high)
        for n, variable in enumerate(self.variables):
            variable.apply(raw, classes[:, n], before)
        for i, decimals in self.decimals.items():
            raw[:, i] = raw[:, i].round(decimals=decimals)
        return raw


class _Variable:
    """A column's classes: its listed values, then "missing", "unchanged" and "any other number"."""

    # Whether the next variable is this one's second digit.
    leading = False

    def __init__(
        self, index: int, column: Column, scale: Scale, changing: bool, device: torch.device | str
    ) -> None:
        self.index, self.category = index, column.kind == "category"
        self.listed = list(range(len(column.values))) if self.category else list(scale.atoms)
        self.continuous = scale.continuous and not self.category
        self.missing = column.missing or not (self.listed or self.continuous)
        self.sticky = changing and scale.sticky and not self.category
        options = [*self.listed, *[math.nan] * (self.missing + self.sticky + self.continuous)]
        self.options = torch.tensor(options, dtype=torch.float64, device=device)
        self.size = len(options)
        self.unchanged, self.tolerance = len(self.listed) + self.missing, tolerance(column)

    def classify(self, raw: Tensor, before: Tensor | None) -> Tensor:
        x = raw[..., self.index]
        if self.category:
            result = torch.where((x >= 0) & (x < len(self.listed)), x, UNKNOWN).long()
        else:
            result = torch.full_like(x, self.size - 1 if self.continuous else UNKNOWN, dtype=torch.long)
            if self.sticky and before is not None:
                result.masked_fill_(x == before[..., self.index], self.unchanged)
            for n, atom in enumerate(self.listed):
                result.masked_fill_((x - atom).abs() <= self.tolerance * abs(atom), n)
        return result.masked_fill_(x.isnan(), len(self.listed)) if self.missing else result

    def apply(self, raw: Tensor, classes: Tensor, before: Tensor | None) -> None:
        x = torch.where(classes < self.unchanged, self.options[classes], raw[:, self.index])
        if self.sticky and before is not None:
            x = torch.where(classes == self.unchanged, before[:, self.index], x)
        raw[:, self.index] = x


class _Digit(_Variable):
    """One of a category's two digits. Their sizes grow with the root of the number of values."""

    def __init__(self, index: int, column: Column, radix: int, leading: bool) -> None:
        super().__init__(index, column, Scale(), False, "cpu")
        self.radix, self.leading, self.classes = radix, leading, self.size
        self.size = -(-self.classes // radix) if leading else radix

    def classify(self, raw: Tensor, before: Tensor | None) -> Tensor:
        whole = super().classify(raw, before)
        return whole.where(whole == UNKNOWN, whole // self.radix if self.leading else whole % self.radix)

    def apply(self, raw: Tensor, classes: Tensor, before: Tensor | None) -> None:
        if self.leading:
            raw[:, self.index] = classes * self.radix
            return
        # The last first digit has fewer second ones than the others.
        base = raw[:, self.index]
        whole = base + classes % (self.classes - base).clamp(max=self.radix)
        raw[:, self.index] = whole.masked_fill(whole >= len(self.listed), math.nan)


def _variables(
    index: int, column: Column, scale: Scale, changing: bool, device: torch.device | str
) -> list[_Variable]:
    if scale.radix and column.kind == "category":
        return [_Digit(index, column, scale.radix, leading) for leading in (True, False)]
    return [_Variable(index, column, scale, changing, device)]


def tolerance(column: Column) -> float:
    """How far from an atom, as a share of it, a value may be. Differences of times are rounded."""
    return 1e-5 if column.clock == "gap" else 0.0


@functools.lru_cache(1024)
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Made once, since a copy to a GPU waits for all its queued work. Never change the result."""
    return torch.tensor(values, dtype=torch.long, device=device)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory the copy is queued, and the host runs on ahead."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def one_hot(classes: Tensor, sizes: Sequence[int]) -> Tensor:
    """The variables' indicators side by side. An unknown class sets none."""
    starts = constant((0, *itertools.accumulate(sizes))[:-1], classes.device)
    result = torch.zeros((*classes.shape[:-1], sum(sizes)), device=classes.device)
    return result.scatter_(-1, classes.clamp(min=0) + starts, (classes >= 0).float())
