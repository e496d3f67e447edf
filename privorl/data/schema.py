"""A table's schema, as its owner wrote it."""

import datetime
import json
import math
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from privorl.data.about import About
from privorl.data.analyses import MOST_ANALYSES, Analysis, AnalysisName
from privorl.data.keys import Keys, Text
from privorl.data.times import DAY, Bound, TimeGrid
from privorl.errors import InputError

FORMAT = 1
ROLES = ("person", "episode", "time", "terminated", "truncated")
MAX_EXPRESSIONS = 500
# A float holds about 15 digits, and some are needed before the point.
MAX_DECIMALS = 9
# The column of ids that `person = { from = "file" }` adds, unless the owner names it.
FILE_COLUMN = "file"
# Cells that stand for a missing value, such as -99 or "refused".
Codes = tuple[int | float | str, ...]


def check_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise InputError(f'"{name}" is not an encoding. Write one such as "cp1252"') from None
    return name


def round_up(value: float, decimals: int) -> float:
    """The least number with so many decimals that is not below the value."""
    nearest = round(value, decimals)
    return nearest if nearest >= value else round(nearest + 10.0**-decimals, decimals)


def round_down(value: float, decimals: int) -> float:
    return 0.0 - round_up(-value, decimals)


class _Range(Keys, frozen=True):
    min: Bound | None = None
    max: Bound | None = None
    missing: bool = False
    description: Text | None = None
    missing_values: Codes = ()
    # The number that each word stands for, as in { Low = 40 }.
    words: dict[str, Bound] = {}
    # No released value has more.
    decimals: int | None = Field(default=None, ge=0, le=MAX_DECIMALS, strict=True)

    later: ClassVar[tuple[str, ...]] = ("description", "missing_values", "words", "decimals")

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if self.min is not None and self.max is not None:
            if self.min > self.max:
                raise ValueError("min is above max. Swap them")
            if getattr(self, "type", None) == "integer" and math.ceil(self.min) > self.max:
                raise ValueError("no whole number lies between min and max. Widen them")
            if self.decimals is not None and round_up(self.min, self.decimals) > self.max:
                raise ValueError("no number with so few decimals lies between min and max. Widen them")
        return self

    @model_validator(mode="after")
    def _decimals_fit(self) -> Self:
        if self.decimals is not None and (kind := getattr(self, "type", None)) != "number":
            raise ValueError(f'decimals are for type = "number", and this has type = "{kind}". Remove them')
        return self


class Entry(_Range, frozen=True):
    """One column under [observations] or [actions]."""

    type: Literal["number", "integer", "category", "boolean", "date"] = "number"
    values: tuple[bool | int | float | str, ...] | None = None
    static: bool = False
    # Released, but never shown to an agent.
    hidden: bool = False

    later = (*_Range.later, "hidden")

    @model_validator(mode="before")
    @classmethod
    def _implied_type(cls, data: Any) -> Any:
        if not isinstance(data, Mapping) or "type" in data:
            return data
        if data.get("values") is not None:
            return {**data, "type": "category"}
        if any(isinstance(data.get(key), datetime.date) for key in ("min", "max")):
            return {**data, "type": "date"}
        return data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.type in ("category", "boolean") and (self.min, self.max) != (None, None):
            raise ValueError(f"a {self.type} has no min or max. Remove them or change the type")
        if self.words and self.type not in ("number", "integer"):
            raise ValueError(f"words stand for numbers, and this is a {self.type}. Remove them")
        if self.values is None:
            return self
        if self.type != "category":
            raise ValueError(f'values make a category. Remove them or type = "{self.type}"')
        if not self.values:
            raise ValueError('values is empty. List them, or write type = "category" alone')
        spelled = {" ".join(str(value).split()) for value in self.values}
        if "" in spelled or any(isinstance(v, float) and not math.isfinite(v) for v in self.values):
            raise ValueError("a value is blank or not finite. For missing values, write missing = true")
        if min(len(spelled), len(set(self.values))) < len(self.values):
            raise ValueError("values lists the same value twice. Remove one")
        return self


class Reward(_Range, frozen=True):
    """The reward's column. With `missing`, a blank is a reward of zero."""

    column: str
    type: Literal["number", "integer"] = "number"


class Derived(Keys, frozen=True):
    """A column that is computed from the others."""

    expression: str
    description: Text | None = None

    later = ("description",)


class Schema(Keys, frozen=True):
    """All that a schema says counts as public."""

    format: int = FORMAT
    person: str | None = None
    episode: str | None = None
    time: str | None = None
    reward: Reward | None = None
    terminated: str | None = None
    truncated: str | None = None
    max_steps: int | None = Field(default=None, ge=1, strict=True)
    observations: dict[str, Entry] = {}
    actions: dict[str, Entry] = {}
    rules: tuple[str, ...] = Field(default=(), max_length=MAX_EXPRESSIONS)
    derived: dict[str, Derived] = Field(default={}, max_length=MAX_EXPRESSIONS)
    analyses: dict[AnalysisName, Analysis] = Field(default={}, max_length=MOST_ANALYSES)
    about: About | None = None
    # The rest of `time = { column, ... }`.
    time_grid: TimeGrid | None = None
    time_description: Text | None = None
    # Whether the owner wrote `person = false`. A schema that says nothing of a person is not synthesized.
    no_person: bool = False
    # Whether each file is one person. `person` then names a column that only the release has.
    person_from_file: bool = False

    # These settle files that could be read in two ways.
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    time_type: Literal["number", "date"] | None = None
    repeated_times: Literal["refuse", "keep"] = "refuse"
    exact_ids: bool = False
    sheet: str | None = None
    encoding: Annotated[str | None, AfterValidator(check_encoding)] = None
    units_row: bool | None = None
    multiline_cells: bool | None = None
    short_rows: Literal["refuse", "pad"] = "refuse"
    blank_times: Literal["refuse", "skip"] = "refuse"
    missing_values: Codes = ()
    value_labels: bool = True
    # So many people's cells in each column may be mended to fit it, so that the schema need not show them.
    max_exceptions: int = Field(default=0, ge=0, strict=True)

    # Set by the reader: each column's name here and in the source, in the source's order.
    header: tuple[tuple[str, str], ...] = ()

    later = (
        *("rules", "derived", "about", "time_grid", "time_description", "no_person", "person_from_file"),
        *("units_row", "multiline_cells", "short_rows", "blank_times", "missing_values", "value_labels"),
        *("max_exceptions", "analyses"),
    )
    internal = ("header", "time_grid", "time_description", "no_person", "person_from_file")

    @property
    def entries(self) -> dict[str, Entry]:
        return self.observations | self.actions

    @property
    def _uses(self) -> list[tuple[str, str]]:
        roles = [role for role in ROLES if role != "episode" or self.episode != self.person]
        uses = [(getattr(self, role), role) for role in roles] + [
            (self.reward and self.reward.column, "reward")
        ]
        uses += [(name, "an observation") for name in self.observations]
        return [(n, use) for n, use in uses if n is not None] + [(name, "an action") for name in self.actions]

    @property
    def names(self) -> list[str]:
        """Every column that has a role."""
        return [name for name, _ in self._uses]

    @property
    def source_names(self) -> list[str]:
        """Those that the source must have."""
        return [name for name in self.names if not (self.person_from_file and name == self.person)]

    @property
    def measured(self) -> dict[str, Entry | Reward]:
        """The observations, the actions and the reward, by column."""
        return {**self.entries, **({self.reward.column: self.reward} if self.reward else {})}

    def for_written_file(self) -> Self:
        """Without the keys that describe the source's spelling, which a release's table does not share."""
        literal: dict[str, Any] = {"missing_values": (), "words": {}}
        update: dict[str, Any] = {
            part: {name: entry.model_copy(update=literal) for name, entry in getattr(self, part).items()}
            for part in ("observations", "actions")
        }
        update["reward"] = self.reward and self.reward.model_copy(update=literal)
        for key in "encoding", "person_from_file", "short_rows", "blank_times", "missing_values":
            update[key] = type(self).model_fields[key].default
        update |= {"decimal": self.decimal or ".", "units_row": False, "max_exceptions": 0}
        return self.model_copy(update=update)

    @property
    def decimals(self) -> dict[str, int]:
        """By column, for those that limit them."""
        return {name: entry.decimals for name, entry in self.measured.items() if entry.decimals is not None}

    @property
    def declares(self) -> bool:
        """Whether it states something that rows can go against, beyond each column's own type and bounds."""
        return bool(self.rules or self.derived or self.time_grid or self.decimals)

    @property
    def descriptions(self) -> dict[str, str]:
        """By column, for those that have one."""
        found = {name: entry.description for name, entry in self.entries.items()}
        found |= {name: entry.description for name, entry in self.derived.items()}
        if self.reward is not None:
            found[self.reward.column] = self.reward.description
        if self.time is not None:
            found[self.time] = self.time_description
        return {name: text for name, text in found.items() if text}

    @model_validator(mode="before")
    @classmethod
    def _not_newer(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and data.get("format", FORMAT) != FORMAT:
            raise ValueError(
                f"format {data['format']} is not {FORMAT}, which this version reads. Upgrade privorl"
            )
        return data

    @model_validator(mode="before")
    @classmethod
    def _forms_of_person(cls, data: Any) -> Any:
        person = data.get("person") if isinstance(data, Mapping) else None
        if person is None or isinstance(person, str):
            return data
        if person is False:
            return {**data, "person": None, "no_person": True}
        if isinstance(person, Mapping) and person.get("from") == "file" and set(person) <= {"from", "column"}:
            return {**data, "person": person.get("column", FILE_COLUMN), "person_from_file": True}
        raise ValueError(
            'person is not clear. Write person = "column", person = { from = "file" } if each file is one '
            "person, or person = false if there is none"
        )

    @field_validator("reward", mode="before")
    @classmethod
    def _plain_reward(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value

    @field_validator("rules", mode="before")
    @classmethod
    def _one_rule(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("derived", mode="before")
    @classmethod
    def _plain_derived(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return {name: {"expression": v} if isinstance(v, str) else v for name, v in value.items()}

    @model_validator(mode="before")
    @classmethod
    def _time_in_braces(cls, data: Any) -> Any:
        if not isinstance(data, Mapping) or not isinstance(data.get("time"), Mapping):
            return data
        written = {key: value for key, value in data["time"].items() if key not in ("column", "description")}
        try:
            time = _Time.model_validate(data["time"])
            grid = TimeGrid.model_validate(written) if written else None
        except ValidationError as error:
            raise ValueError(
                f"time{_explain(error).replace(', ', '.', bool(error.errors()[0]['loc']))}"
            ) from None
        keys = {"time": time.column, "time_description": time.description, "time_grid": grid}
        return {**data, **keys, "time_type": _time_type(written, data.get("time_type"))}

    @model_validator(mode="after")
    def _one_role_each(self) -> Self:
        if not self.measured and self.time is None:
            raise ValueError("there is no column to release. List some under [observations] or [actions]")
        if hidden := [name for name, entry in self.actions.items() if entry.hidden]:
            raise ValueError(
                f'the action "{hidden[0]}" is hidden, but an agent knows what it does. Remove hidden = true, '
                "or move the column to [observations]"
            )
        seen: dict[str, str] = {}
        for name, use in self._uses + [(name, "derived") for name in self.derived]:
            if name in seen:
                raise ValueError(
                    f'column "{name}" is both {seen[name]} and {use}. Give it one role, or copy it'
                )
            seen[name] = use
        return self

    @model_validator(mode="after")
    def _grid_fits(self) -> Self:
        grid = self.time_grid
        if grid is not None and self.time is None:
            raise ValueError("time has no column. Name it")
        if grid is None or grid.step is None or self.time_type != "date":
            return self
        seconds = grid.step * DAY
        if round(seconds) < 1 or abs(seconds - round(seconds)) > 1e-6:
            raise ValueError('the step of time is not a whole number of seconds. Write one like "4h"')
        if grid.min is None and (12 % grid.step if grid.months else DAY % round(seconds)):
            raise ValueError("time needs a min, to say on which date its steps start. Add one")
        return self

    @model_validator(mode="after")
    def _derived_are_named(self) -> Self:
        if not all(name.strip() for name in self.derived):
            raise ValueError("a derived column has a blank name. Name it")
        return self


class _Time(Keys, frozen=True):
    """The keys of `time = { ... }`."""

    column: str
    description: Text | None = None
    min: Any = None
    max: Any = None
    step: Any = None
    values: Any = None


def _time_type(grid: Mapping[str, Any], declared: Any) -> Any:
    """The way in which the bounds and the grid are written says whether times are dates."""
    listed = grid["values"] if isinstance(grid.get("values"), list | tuple) else ()
    times = [time for time in (grid.get("min"), grid.get("max"), *listed) if time is not None]
    types = {"date" if isinstance(time, datetime.date) else "number" for time in times}
    if isinstance(grid.get("step"), str | datetime.timedelta):
        types.add("date")
    if len(types) > 1 or (types and declared not in (None, *types)):
        raise ValueError(
            "time mixes numbers and dates. For dates, write bounds like 2024-01-31 and a step like "
            '"4h". For numbers, write numbers throughout'
        )
    return declared or next(iter(types), None)


def read_schema(schema: str | os.PathLike[str] | Mapping[str, Any] | Schema) -> Schema:
    """Takes a TOML file, the same keys in a dict, or a Schema. `checked_schema` also checks its rules."""
    if isinstance(schema, Schema):
        return schema
    place, keys = (
        ("The schema", schema) if isinstance(schema, Mapping) else (str(schema), _toml(Path(schema)))
    )
    return validate(keys, place)


def validate(keys: Mapping[str, Any], place: str = "The schema") -> Schema:
    try:
        return Schema.model_validate(keys)
    except ValidationError as error:
        raise InputError(f"{place}{_explain(error)}") from None


def require_person(schema: Schema | None) -> None:
    """Only the owner can know whose rows belong together, so synthesis waits until the schema says."""
    if schema is not None and schema.person is None and not schema.no_person:
        raise InputError(
            'The schema does not say who the person is. At its top, write person = "..." with the column '
            "that tells people apart, so that all of a person's rows are protected together, or person = "
            '{ from = "file" } if each file is one person. If no column tells people apart, write '
            "person = false: then only single episodes or transitions are protected."
        )


def _toml(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        # Notepad and PowerShell save with a byte-order mark.
        return tomllib.loads(raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. `privorl init TABLE` drafts a schema.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the schema is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path}: not valid TOML: {error}. Text, and names with spaces, go in "straight quotes".'
        ) from None


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    keys, given = [str(key) for key in first["loc"][:3]], first["input"]
    message = first["msg"].removeprefix("Value error, ")
    if len(keys) == 2 and keys[0] in ("observations", "actions"):
        # TOML takes the dot in price.a for nesting, and any key below a [section] for part of it.
        parts = given if isinstance(given, Mapping) else {}
        if inner := [k for k, v in parts.items() if isinstance(v, Mapping) and k != "words"]:
            message = f'a name with a dot needs quotes. Write "{keys[1]}.{inner[0]}"'
        elif first["type"] == "model_type" and keys[1] in Schema.model_fields:
            message = f"move this key to the top of the file, above [{keys[0]}]"
        elif first["type"] == "model_type":
            message = 'describe the column in braces, such as {} for a number or { type = "category" }'
    if len(keys) == 2 and keys[0] == "derived" and first["type"] == "model_type":
        message = 'write an expression in quotes, such as "age < 18"'
        if keys[1] in Schema.model_fields:
            message = "move this key to the top of the file, above [derived]"
    if keys == ["analyses"] and first["type"] == "too_long":
        message = f"there are more than {MOST_ANALYSES}, and all share one budget. Remove some"
    elif keys[:1] == ["analyses"] and first["type"].endswith(("_type", "missing")):
        message = 'under [analyses.NAME], write outcome = "log(wage)", terms = ["age"] and within = false'
    if keys == ["about"] and isinstance(given, Mapping) and (above := set(given) & set(Schema.model_fields)):
        message = f"move {min(above)} to the top of the file, above [about]"
    if keys[:1] == ["rules"] and first["type"].endswith("_type"):
        keys, message = keys[:1], 'write a list of quoted rules at the top of the file, such as ["age >= 18"]'
    if keys == ["column"] and first["type"] == "missing":
        message = 'name the column, such as column = "year"'
    if "missing_values" in keys[:1] + keys[2:] and first["type"].endswith("_type"):
        keys = keys[: keys.index("missing_values") + 1]
        message = 'write a list of numbers and quoted text, such as [-99, "refused"]'
    if keys[2:] == ["values"] and len(first["loc"]) > 3:
        message = "values must be numbers, true, false or quoted text"
    where = f", {'.'.join(keys)}" if keys else ""
    return f"{where}: {message}{'' if message.endswith(('?', '.')) else '.'}"
