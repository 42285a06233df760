"""Reads adapter_config.json, and refuses each setting that would make a plain merge wrong."""

# Pydantic evaluates these annotations, and Python 3.9 cannot evaluate `X | None`.

import math
import re
from pathlib import Path
from typing import Optional, TypeVar

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from transformer.convert.huggingface.adapters import ADAPTER_CONFIG
from transformer.convert.huggingface.json_files import read_json
from transformer.utils.errors import UserError

Value = TypeVar("Value")

# These keys matter only in training, or they choose the modules, which the tensors also show.
_KEYS_WITHOUT_EFFECT = {
    *("auto_mapping", "inference_mode", "peft_version", "task_type", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "merge_weights"),
    "fan_in_fan_out",  # PEFT corrects this for each layer.
    # These only describe an initialization, which `init_lora_weights` names.
    *("loftq_config", "corda_config", "lora_ga_config", "astra_config"),
}
# The other initializations, such as PiSSA, also change the weights of the base model.
_SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
MERGE_ADVICE = "Merge the adapter with PEFT's merge_and_unload(), and save the merged model."


class AdapterConfig(BaseModel):
    """The keys of adapter_config.json that mindseq applies, with the defaults of PEFT."""

    base_model_name_or_path: Optional[str] = None
    revision: Optional[str] = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: Optional[dict[re.Pattern[str], PositiveInt]] = None
    alpha_pattern: Optional[dict[re.Pattern[str], FiniteFloat]] = None
    modules_to_save: Optional[list[str]] = None
    ensure_weight_tying: bool = False

    def rank(self, module: str) -> int:
        return _value_for(module, self.rank_pattern, self.r)

    def scale(self, module: str) -> float:
        """Return the factor of the product of a module's two matrices."""
        rank = self.rank(module)
        alpha = _value_for(module, self.alpha_pattern, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter_config(folder: Path) -> AdapterConfig:
    """Return an adapter's config. A key that mindseq does not know must be turned off."""
    path = folder / ADAPTER_CONFIG
    settings = read_json(path)
    for key, value in sorted(settings.items(), key=lambda item: item[0] != "peft_type"):
        if key in _SUPPORTED_VALUES:
            is_supported = value in _SUPPORTED_VALUES[key]
        else:
            is_supported = not value or key in {*_KEYS_WITHOUT_EFFECT, *AdapterConfig.model_fields}
        if not is_supported:
            raise UserError(
                f"{path}: {key} is {value!r:.100}, which mindseq does not implement. {MERGE_ADVICE}"
            )
    try:
        return AdapterConfig.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{path}: {problem['loc'][0]} cannot be used: {problem['msg']}.") from None


def _value_for(
    module: str, patterns: Optional[dict[re.Pattern[str], Value]], default: Value
) -> Value:
    """Return the value of the first pattern that matches the last parts of a module's name."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
    for pattern, value in (patterns or {}).items():
        if any(pattern.fullmatch(module, start) for start in starts):
            return value
    return default
