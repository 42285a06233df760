"""The settings with which a model's prompts are made. They are stored with the model."""

# Pydantic evaluates these annotations, and Python 3.9 cannot evaluate `X | None`.

from typing import Annotated, Any, NamedTuple, Optional

from pydantic import AfterValidator, BaseModel, ConfigDict, StrictBool

from transformer.config.instructions import check_instruction
from transformer.utils.errors import UserError


class ChatOptions(NamedTuple):
    """The settings that a user can change. None keeps the model's, and "" removes a text."""

    chat: Optional[bool] = None
    instruction: Optional[str] = None
    system_prompt: Optional[str] = None

    @classmethod
    def read_from(cls, settings: Any) -> "ChatOptions":
        """Take the options from the attributes of parsed flags or of a config's `data` section."""
        return cls(*(getattr(settings, name) for name in cls._fields))


class ChatFormat(BaseModel):
    """A chat template and an instruction. With the defaults, a source is used as it is."""

    model_config = ConfigDict(frozen=True)

    template: Optional[str] = None  # The model's own Jinja template.
    special_tokens: dict[str, str] = {}  # The template's variables, such as `bos_token`.
    end_of_turn_id: Optional[int] = None  # It ends an answer, if the usual end token does not.
    uses_template: StrictBool = False
    instruction: Annotated[str, AfterValidator(check_instruction)] = ""
    system_prompt: str = ""

    @property
    def is_active(self) -> bool:
        """Whether a source is put into an instruction or a template."""
        return self.uses_template or bool(self.instruction)

    def as_options(self) -> ChatOptions:
        """Return the options that turn the stored format of the same model into this one."""
        return ChatOptions(self.uses_template, self.instruction, self.system_prompt)

    def describe(self) -> dict[str, Any]:
        """Return the JSON form, which is empty for a model with no template or instruction."""
        return self.model_dump(exclude_defaults=True)

    def names_language(self, side: str) -> bool:
        """Return whether the instruction names the language of the "source" or the "target"."""
        return f"{{{side}_language}}" in self.instruction

    def with_options(self, options: ChatOptions) -> "ChatFormat":
        """Return the changed format. Raise a UserError for an option that would have no effect."""
        if options.chat and not self.template:
            raise UserError(
                "this model has no chat template. Leave out --chat (data.chat in a config)."
            )
        try:
            check_instruction(options.instruction or "")
        except ValueError as error:
            raise UserError(f"the instruction {error}.") from None
        values = zip(("uses_template", "instruction", "system_prompt"), options)
        changed = self.model_copy(update={key: value for key, value in values if value is not None})
        if changed.system_prompt not in ("", self.system_prompt) and not changed.uses_template:
            raise UserError(
                "a system prompt needs a chat template, but the model has none or it is turned "
                "off. Put the text into the instruction instead."
            )
        return changed
