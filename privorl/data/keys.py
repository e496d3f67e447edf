"""What the records that an owner writes by hand have in common."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

Text = Annotated[str, Field(max_length=10_000)]


class Keys(BaseModel, frozen=True, extra="forbid"):
    # Stored only when set, so that earlier versions open the releases that use none.
    later: ClassVar[tuple[str, ...]] = ()
    # Filled in by privorl, and so never suggested.
    internal: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, Mapping) else ():
            if key in cls.model_fields:
                continue
            known = [name for name in cls.model_fields if name not in cls.internal]
            if close := difflib.get_close_matches(str(key).lower(), known, n=1):
                raise ValueError(f'unknown key "{key}". Did you mean "{close[0]}"?')
            raise ValueError(f'unknown key "{key}". The keys are {", ".join(known)}')
        return data

    @model_serializer(mode="wrap")
    def _stored(self, dump: SerializerFunctionWrapHandler) -> Any:
        unset = {key for key in self.later if getattr(self, key) == type(self).model_fields[key].default}
        return {key: value for key, value in dump(self).items() if key not in unset}
