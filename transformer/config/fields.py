"""The value types of config keys, and the base class of every config section."""

# Pydantic evaluates these annotations, and Python 3.9 cannot evaluate `X | None`.

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _wrap_string_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_refuse_boolean), Field(ge=0, lt=2**31)]
Count = Annotated[Integer, Field(gt=0)]
Number = Annotated[float, BeforeValidator(_refuse_boolean), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(lt=1)]
Names = Annotated[list[str], BeforeValidator(_wrap_string_in_list), Field(min_length=1)]


class Section(BaseModel):
    """The base class of every config section. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)
    # This maps aliases to the keys that they stand for. Most aliases come from LLM Foundry.
    spellings: ClassVar[dict[str, str]] = {}

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return `values` with each alias replaced by the key that it stands for.

        If a key appears under two names, the later value wins, because it comes from the later
        file.
        """
        return {cls.spellings.get(key, key): value for key, value in values.items()}

    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, values: Any) -> Any:
        """Drop null values, so that the defaults apply. Keep unknown keys, to report them."""
        if not isinstance(values, dict):
            return values
        return {
            key: value
            for key, value in cls.resolve_aliases(values).items()
            if value is not None or key not in cls.model_fields
        }


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested dicts as one flat dict, with dotted keys such as `model.heads`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat.update(
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
