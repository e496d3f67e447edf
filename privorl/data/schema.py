"""A table's schema, as its owner wrote it."""

import datetime
import difflib
import json
import math
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)

from privorl.errors import InputError

FORMAT = 1
ROLES = ("person", "episode", "time", "terminated", "truncated")
_EPOCH = datetime.datetime(1970, 1, 1)


def days(moment: datetime.date) -> float:
    """Days since 1970. A time with a zone counts in UTC."""
    if not isinstance(moment, datetime.datetime):
        return float((moment - _EPOCH.date()).days)
    offset = moment.utcoffset() or datetime.timedelta()
    return (moment.replace(tzinfo=None) - _EPOCH - offset).total_seconds() / 86400


def _bound(value: Any) -> Any:
    if isinstance(value, datetime.date):
        return days(value)
    if isinstance(value, str | bool):
        raise ValueError("write a number, or a date such as 2024-01-31, without quotes")
    return value


def check_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise InputError(f'"{name}" is not an encoding. Write one such as "cp1252"') from None
    return name


Bound = Annotated[Annotated[float, Field(allow_inf_nan=False)] | None, BeforeValidator(_bound)]


class _Keys(BaseModel, frozen=True, extra="forbid"):
    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, Mapping) else ():
            if key in cls.model_fields:
                continue
            known = [name for name in cls.model_fields if name != "header"]
            if close := difflib.get_close_matches(str(key).lower(), known, n=1):
                raise ValueError(f'unknown key "{key}". Did you mean "{close[0]}"?')
            raise ValueError(f'unknown key "{key}". The keys are {", ".join(known)}')
        return data


class _Range(_Keys, frozen=True):
    min: Bound = None
    max: Bound = None
    missing: bool = False

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if self.min is not None and self.max is not None:
            if self.min > self.max:
                raise ValueError("min is above max. Swap them")
            if getattr(self, "type", None) == "integer" and math.ceil(self.min) > self.max:
                raise ValueError("no whole number lies between min and max. Widen them")
        return self


class Entry(_Range, frozen=True):
    """One column under [observations] or [actions]."""

    type: Literal["number", "integer", "category", "boolean", "date"] = "number"
    values: tuple[bool | int | float | str, ...] | None = None
    static: bool = False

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


class Schema(_Keys, frozen=True):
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

    # Set by the reader: each column's name here and in the source, in the source's order.
    header: tuple[tuple[str, str], ...] = ()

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
        """Every column that is read."""
        return [name for name, _ in self._uses]

    @model_validator(mode="before")
    @classmethod
    def _not_newer(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and data.get("format", FORMAT) != FORMAT:
            raise ValueError(
                f"format {data['format']} is not {FORMAT}, which this version reads. Upgrade privorl"
            )
        return data

    @field_validator("reward", mode="before")
    @classmethod
    def _plain_reward(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value

    @model_serializer(mode="wrap")
    def _stored(self, dump: SerializerFunctionWrapHandler) -> Any:
        """Later keys are stored only when set, so that earlier versions open the releases that use none."""
        unset = {key for key in ("units_row", "multiline_cells") if getattr(self, key) is None}
        return {key: value for key, value in dump(self).items() if key not in unset}

    @model_validator(mode="after")
    def _one_role_each(self) -> Self:
        if not self.actions:
            raise ValueError("there is no action. List the column that records the decision under [actions]")
        seen: dict[str, str] = {}
        for name, use in self._uses:
            if name in seen:
                raise ValueError(
                    f'column "{name}" is both {seen[name]} and {use}. Give it one role, or copy it'
                )
            seen[name] = use
        return self


def read_schema(schema: str | os.PathLike[str] | Mapping[str, Any] | Schema) -> Schema:
    """Takes a TOML file, the same keys in a dict, or a Schema."""
    if isinstance(schema, Schema):
        return schema
    place, keys = (
        ("The schema", schema) if isinstance(schema, Mapping) else (str(schema), _toml(Path(schema)))
    )
    try:
        return Schema.model_validate(keys)
    except ValidationError as error:
        raise InputError(f"{place}{_explain(error)}") from None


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
        if isinstance(given, Mapping) and (inner := [k for k, v in given.items() if isinstance(v, Mapping)]):
            message = f'a name with a dot needs quotes. Write "{keys[1]}.{inner[0]}"'
        elif first["type"] == "model_type" and keys[1] in Schema.model_fields:
            message = f"move this key to the top of the file, above [{keys[0]}]"
        elif first["type"] == "model_type":
            message = 'describe the column in braces, such as {} for a number or { type = "category" }'
    if keys[2:] == ["values"] and len(first["loc"]) > 3:
        message = "values must be numbers, true, false or quoted text"
    where = f", {'.'.join(keys)}" if keys else ""
    return f"{where}: {message}{'' if message.endswith('?') else '.'}"
