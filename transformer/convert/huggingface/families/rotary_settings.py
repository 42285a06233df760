"""Converts between the RoPE keys of config.json and the fields for rotary positions."""

from __future__ import annotations

import math

from transformer.convert.huggingface.json_files import Settings
from transformer.model.spec import ModelSpec
from transformer.utils.errors import UserError

_DEFAULT_BASE = 10000.0
_ORIGINAL_POSITIONS = "original_max_position_embeddings"
# For each `rope_type`, this maps the keys of `model.rotary_scaling` to those of transformers.
_SCALING_KEYS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "original_positions": _ORIGINAL_POSITIONS,
        "slow_rotations": "low_freq_factor",
        "fast_rotations": "high_freq_factor",
    },
    "yarn": {
        "factor": "factor",
        "original_positions": _ORIGINAL_POSITIONS,
        "slow_rotations": "beta_slow",
        "fast_rotations": "beta_fast",
        "truncate": "truncate",
        "attention_factor": "attention_factor",
    },
}


def read_rotary_fields(config: Settings, max_positions: int) -> Settings:
    """Return `rotary_base` and `rotary_scaling`, from the keys of transformers 4 or 5."""
    section = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    stated = config.get(section) or {}
    if not isinstance(stated, dict) or any(isinstance(value, dict) for value in stated.values()):
        raise UserError(f"{section} should be one group of settings that applies to all layers.")
    # Where a key stands both inside and outside the section, this order is that of transformers.
    settings = {
        _ORIGINAL_POSITIONS: max_positions,
        **_set_values(config, "rope_theta", "partial_rotary_factor"),
        **_set_values(stated, *stated),
        **_set_values(config, _ORIGINAL_POSITIONS),
    }
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind not in _SCALING_KEYS:
        raise UserError(
            f"{section} has the type {kind}, which mindseq does not implement. The supported types "
            f"are {', '.join(_SCALING_KEYS)}."
        )
    if settings.get("partial_rotary_factor", 1) != 1:
        raise UserError(
            f"partial_rotary_factor is {settings['partial_rotary_factor']}, but mindseq supports "
            "only 1."
        )
    keys = _SCALING_KEYS[kind]
    if kind == "yarn":
        settings.setdefault("factor", max_positions / (settings[_ORIGINAL_POSITIONS] or 1))
        settings.setdefault("attention_factor", _yarn_attention_factor(settings))
    elif missing := [key for key in keys.values() if key not in settings]:
        raise UserError(f"{section} has the type {kind}, which needs {missing[0]}.")
    scaling = {field: settings[key] for field, key in keys.items() if key in settings}
    return {
        "rotary_base": settings.get("rope_theta", _DEFAULT_BASE),
        "rotary_scaling": {"name": kind, **scaling} if scaling else {},
    }


def write_rotary_keys(spec: ModelSpec) -> Settings:
    """Return the keys in the spelling of transformers 4, which transformers 5 also reads."""
    scaling = spec.rotary_scaling
    keys: Settings = {"rope_theta": spec.rotary_base}
    if scaling.name != "none":
        values = {
            key: getattr(scaling, field) for field, key in _SCALING_KEYS[scaling.name].items()
        }
        keys["rope_scaling"] = {"rope_type": scaling.name, **values}
    return keys


def _set_values(settings: Settings, *keys: str) -> Settings:
    return {key: settings[key] for key in keys if settings.get(key) is not None}


def _yarn_attention_factor(settings: Settings) -> float:
    """Return the factor of the YaRN paper, or DeepSeek's ratio of two such factors."""
    growth = 0.1 * math.log(max(settings["factor"], 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return float((1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"]))
    return 1 + growth
