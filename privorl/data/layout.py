"""What the columns of a data set mean."""

from typing import Any, Literal

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, model_serializer

from privorl.data.schema import MAX_DECIMALS, Schema

Value = bool | int | float | str
# The fields of a layout that only evaluation uses. Files keep them beside the layout, under Minari's names.
FOR_EVALUATION = {"eval_env_spec", "requirements"}


class Column(BaseModel, frozen=True, extra="forbid"):
    """One scalar of an observation or an action. A category is stored as an index into `values`."""

    name: str
    kind: Literal["number", "integer", "category"] = "number"
    # Bounds are declared ones, never read off the data. None is unbounded.
    low: float | None = None
    high: float | None = None
    values: tuple[Value, ...] = ()
    # False when `values` were read off the data. They are then sensitive, and are chosen privately.
    declared: bool = True
    # Whether NaN may stand for a gap.
    missing: bool = False
    # Constant through an episode.
    static: bool = False
    # A table's time becomes two observations: the episode's start, and the gap since the row before.
    clock: Literal["start", "gap"] | None = None
    # An observation that is released, but never shown to an agent.
    hidden: bool = False
    # No synthetic value has more.
    decimals: int | None = Field(None, ge=0, le=MAX_DECIMALS)

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Earlier versions refuse a key that they do not know."""
        unset = {"hidden": not self.hidden, "decimals": self.decimals is None}
        return {key: value for key, value in dump(self).items() if not unset.get(key)}


class Layout(BaseModel, frozen=True, extra="forbid"):
    """Everything here is public, apart from the values of columns that are not `declared`."""

    observations: tuple[Column, ...]
    actions: tuple[Column, ...]
    reward: Column = Column(name="reward")
    # Declared spaces in Minari's JSON. The columns are their leaves, flattened in the spaces' order.
    observation_space: str | None = None
    action_space: str | None = None
    # Gymnasium's EnvSpec as JSON.
    env_spec: str | None = None
    table: Schema | None = None
    max_steps: int | None = None
    # Where agents are scored if not in `env_spec`, and the packages that the environments need.
    eval_env_spec: str | None = None
    requirements: tuple[str, ...] = ()

    @model_serializer(mode="wrap")
    def _without_empty(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Earlier versions refuse a key that they do not know, even an empty one."""
        return {key: value for key, value in dump(self).items() if value or key not in FOR_EVALUATION}

    @property
    def scoring_spec(self) -> str | None:
        return self.eval_env_spec or self.env_spec

    @property
    def columns(self) -> tuple[Column, ...]:
        return (*self.observations, *self.actions, self.reward)


def numbers(name: str, width: int, low: float | None = None, high: float | None = None) -> tuple[Column, ...]:
    """The columns of a plain vector."""
    return tuple(Column(name=f"{name}[{i}]", low=low, high=high) for i in range(width))
