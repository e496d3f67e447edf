"""Frozen, validated settings and the presets."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, StrictFloat, StrictInt, ValidationError, model_validator

from privorl.data.about import About
from privorl.errors import InputError

Level = Literal["transition", "trajectory"]
# By name, so that reading settings needs no torch. Each takes (inputs, outputs, horizon, width, depth).
DENOISERS = {
    "mlp": "privorl.model.mlp:MlpDenoiser",
    "transformer": "privorl.model.transformer:TransformerDenoiser",
    "unet": "privorl.model.unet:UnetDenoiser",
}


class Config(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """docs/settings.md explains each field. All of them count as public."""

    level: Level = "trajectory"

    denoiser: Literal[tuple(DENOISERS)] = "mlp"  # type: ignore[valid-type]
    horizon: int = Field(1, ge=1, le=256)
    width: int = Field(64, ge=8, le=4096, multiple_of=8)
    depth: int = Field(2, ge=1, le=24)
    frequencies: int = Field(5, ge=0, le=10)
    relative: bool = True
    history: bool = True
    staged: bool = True

    steps: int = Field(1200, ge=1, le=1_000_000)
    rows: int = Field(6144, ge=1)
    batch: int | None = Field(None, ge=1)
    learning_rate: float = Field(8e-3, gt=0)
    clip_quantile: float = Field(0.5, gt=0, lt=1)
    micro_rows: int = Field(8192, ge=1)

    pretraining: float = Field(0.2, ge=0)
    warm_start: float = Field(0.7, ge=0)
    public_rewards: bool = False
    curiosity: float = Field(0.11, ge=0, lt=1)
    finetuning_curiosity: float = Field(0.0, ge=0, lt=1)

    calibration: bool = True
    critic: float = Field(1.0, ge=0)
    critic_share: float = Field(0.2, gt=0, lt=1)
    effort: float = Field(4.0, ge=1, le=100)

    sampler: Literal["multistep", "heun"] = "multistep"
    sampler_steps: int = Field(8, ge=2, le=1000)

    # For each mechanism, values in place of its tuned numbers.
    tuning: dict[str, dict[str, StrictInt | StrictFloat]] = {}
    # The settings that the owner gave. The other sizes follow the data.
    chosen: frozenset[str] = Field(frozenset(), exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _given_is_chosen(cls, given: Any) -> Any:
        return {"chosen": frozenset(given), **given} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _single_steps_at_transition_level(self) -> "Config":
        if self.level == "transition" and self.horizon != 1:
            raise ValueError("horizon must be 1 at transition level")
        return self

    def steps_for(self, share: float) -> int:
        """Other training shrinks and grows with the model's."""
        return max(1, round(share * self.steps)) if share else 0


SETTINGS = [name for name, field in Config.model_fields.items() if not field.exclude]
_PAPER = {
    "relative": False,
    "history": False,
    "staged": False,
    "warm_start": 0,
    "pretraining": 0.5,
    "width": 64,
    "depth": 2,
    "curiosity": 0.3,
    "public_rewards": True,
    "frequencies": 0,
    "calibration": False,
    "critic": 0,
    "sampler": "heun",
    "sampler_steps": 16,
}
PRESETS: dict[str, dict[Level, dict[str, Any]]] = {
    "default": {
        "transition": {
            "rows": 2048,
            "steps": 2500,
            "clip_quantile": 0.97,
            "warm_start": 0.3,
            "pretraining": 0.1,
        },
        "trajectory": {},
    },
    "paper": {
        "transition": _PAPER,
        "trajectory": {**_PAPER, "denoiser": "transformer", "horizon": 32},
    },
}


def make_config(
    level: str, source: str | os.PathLike | Mapping | None = None, steps: int | None = None
) -> Config:
    """The level's defaults, then a preset or a file's settings, then --steps."""
    if level not in PRESETS["default"]:
        raise InputError(f'--level is "{level}". Choose transition or trajectory.')
    given = _read(source)
    preset = given.pop("preset", "default")
    if not isinstance(preset, str) or preset not in PRESETS:
        raise InputError(f'There is no preset "{preset}". Choose one of {", ".join(PRESETS)}.')
    for key in "data", "public", "about":
        given.pop(key, None)
    if given.setdefault("level", level) != level:
        raise InputError(
            f"The settings are for {given['level']} level, but --level is {level}. Make them agree."
        )
    if steps is not None:
        given["steps"] = steps
    if preset != "default":
        given = PRESETS[preset][level] | given  # type: ignore[index]
    try:
        return Config(**PRESETS["default"][level] | given | {"chosen": frozenset(given)})  # type: ignore[index]
    except ValidationError as error:
        problems = "; ".join(
            f"{'.'.join(map(str, e['loc'])) or 'settings'}: {e['msg']}" for e in error.errors()
        )
        raise InputError(f"Bad settings ({problems}). The settings are: {', '.join(SETTINGS)}.") from None


def named_data(source: str | os.PathLike | Mapping | None) -> tuple[str | None, list[str]]:
    """The `data` and `public` that a settings file names, for a command that gives none."""
    given = _read(source)
    data, public = given.get("data"), given.get("public", [])
    if (
        not isinstance(data, str | None)
        or not isinstance(public, list)
        or not all(isinstance(p, str) for p in public)
    ):
        raise InputError('In the settings, write data = "NAME" and public = ["NAME", ...].')
    return data, public


def read_about(source: str | os.PathLike | Mapping | None) -> About:
    """The [about] of a settings file."""
    given = _read(source).get("about", {})
    try:
        return About.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
    if not isinstance(given, Mapping):
        cause = "write it as a section, with keys such as title and license"
    elif above := given.keys() & {*SETTINGS, "preset", "data", "public"}:
        cause = f"move {min(above)} to the top of the file, above [about]"
    else:
        cause = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
    place = "The settings" if isinstance(source, Mapping) else source
    raise InputError(f"{place}, about: {cause}{'' if cause.endswith('?') else '.'}")


def _read(source: str | os.PathLike | Mapping | None) -> dict[str, Any]:
    if source is None or isinstance(source, Mapping):
        return dict(source or {})
    if source in PRESETS:
        return {"preset": source}
    try:
        return tomllib.loads(Path(source).read_text(encoding="utf-8-sig"))
    except OSError:
        raise InputError(
            f'--config "{source}" is neither a preset ({", ".join(PRESETS)}) nor a file.'
        ) from None
    except ValueError as error:
        raise InputError(f"{source} is not valid TOML: {error}.") from None
