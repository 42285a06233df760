"""The kinds of value that options take, and the base of every section."""

# Pydantic evaluates these annotations, and Python 3.9 cannot evaluate `X | None`.

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _one_or_several(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_refuse_boolean), Field(ge=0, lt=2**31)]
Count = Annotated[Integer, Field(gt=0)]
Number = Annotated[float, BeforeValidator(_refuse_boolean), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(lt=1)]
Names = Annotated[list[str], BeforeValidator(_one_or_several), Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)
    spellings: ClassVar[dict[str, str]] = {}  # other names of keys, most of them LLM Foundry's

    @classmethod
    def respelt(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Of two spellings of a key the later counts, as it comes from the later file."""
        return {cls.spellings.get(key, key): value for key, value in given.items()}

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given, known = cls.respelt(given), cls.model_fields
        return {key: value for key, value in given.items() if value is not None or key not in known}


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested maps as one, with keys such as `model.heads`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat.update(
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
