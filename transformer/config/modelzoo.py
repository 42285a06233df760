"""Convert the flat YAML config of ModelZoo's Transformer into mindseq's config keys."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal, Optional

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from transformer.config.error_messages import complaint
from transformer.config.fields import Count, Fraction, Integer, Number, Positive, Section
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

# ModelZoo also writes booleans as strings, such as "true".
Flag = Annotated[bool, BeforeValidator(lambda value: str(value).lower())]


class _Schedule(Section):
    """The learning-rate schedule. The defaults are the values that ModelZoo has in its code."""

    learning_rate: Positive = 2.0
    warmup_steps: Count = 8000
    start_decay_step: Integer = 16000
    min_lr: Number = 0.0


class FlatConfig(BaseModel):
    """The ModelZoo keys that mindseq uses. The defaults are those of ModelZoo's large model."""

    vocab_size: Count = 36560
    hidden_size: Count = 1024
    num_hidden_layers: Count = 6
    num_attention_heads: Count = 16
    intermediate_size: Count = 4096
    hidden_act: Literal["relu", "gelu"] = "relu"
    hidden_dropout_prob: Fraction = 0.2
    attention_probs_dropout_prob: Fraction = 0.2
    max_position_embeddings: Count = 128
    seq_length: Count = 128
    label_smoothing: Fraction = 0.1
    compute_type: Literal["mstype.float16", "mstype.float32"] = "mstype.float16"
    batch_size: Count = 96
    accumulation_steps: Count = 1
    device_num: Count = 1
    device_id: Integer = 0
    device_target: Literal["Ascend", "GPU", "CPU"] = "Ascend"
    epoch_size: Count = 52
    optimizer: Literal["Adam"] = "Adam"
    optimizer_adam_beta2: Fraction = 0.997
    lr_schedule: _Schedule = Field(default=_Schedule())
    init_loss_scale_value: Positive = 1024
    scale_factor: Positive = 2
    scale_window: Count = 2000
    save_checkpoint_steps: Count = 2500
    save_checkpoint_num: Count = 30
    save_checkpoint_path: Optional[str] = None
    checkpoint_path: Optional[str] = None
    data_path: Optional[str] = None
    vocab_file: Optional[str] = None
    beam_width: Count = 4
    max_decode_length: Count = 80
    length_penalty_weight: Number = 1.0
    # mindseq always behaves as if these keys were true, and warns if one of them is false.
    enable_lossscale: Flag = True
    enable_save_ckpt: Flag = True
    do_shuffle: Flag = True


_CLOUD_KEYS = (
    *("enable_modelarts", "data_url", "train_url", "checkpoint_url", "output_path", "load_path"),
    "enable_profiling",
)
# These keys belong to ModelZoo's other scripts, or packing and the launcher make them unnecessary.
_SCRIPT_KEYS = (
    *("transformer_network", "initializer_range", "dtype", "distribute", "bucket_boundaries"),
    *("data_file", "model_file", "batch_size_ev", "file_name"),
    *("hidden_dropout_prob_ev", "attention_probs_dropout_prob_ev", "file_format", "result_dir"),
    *("result_path", "input_file", "num_splits", "clip_to_max_len", "max_seq_length", "bucket"),
)
KEYS = (*FlatConfig.model_fields, *_CLOUD_KEYS, *_SCRIPT_KEYS, "data_file_name", "output_file")
PATH_KEYS = ("data_path", "vocab_file", "checkpoint_path", "save_checkpoint_path")


def is_flat_config(content: Any) -> bool:
    """Return whether the content of a YAML file is a ModelZoo config."""
    modelzoo_only_keys = {"transformer_network", "num_hidden_layers"}
    return isinstance(content, dict) and bool(modelzoo_only_keys & content.keys())


def convert(values: dict[str, Any], origin: str, logs_unused_keys: bool) -> dict[str, Any]:
    """Convert the ModelZoo keys in `values` to a mindseq config. All paths must be absolute."""
    try:
        flat = FlatConfig.model_validate(
            {key: values[key] for key in values if values[key] not in ("", None)}
        )
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(map(str, details["loc"]))
        raise UserError(
            f"{origin}: {key} {complaint(details)}, not {details['input']!r}."
        ) from None
    if logs_unused_keys:
        _log_unused_keys(values, flat, origin)
    device = flat.device_target.lower()
    folder = flat.save_checkpoint_path
    return {
        "run_dir": None if folder in (None, "./") else f"{folder}/{Path(origin).stem}",
        "device": f"{device}:{flat.device_id}" if flat.device_id and device != "cpu" else device,
        "data": {
            "train": {"modelzoo": {"mindrecord": flat.data_path}} if flat.data_path else {},
            "max_length": min(flat.seq_length, flat.max_position_embeddings),
            # ModelZoo does not clean its data, so these steps are off to keep the same pairs.
            "clean": dict.fromkeys(("copies", "wrong_script", "duplicates", "length_ratio"), False),
        },
        "tokenizer": {"vocab_size": flat.vocab_size, "vocab": flat.vocab_file},
        "model": _model_section(flat),
        "finetune": {"model": flat.checkpoint_path},
        "training": _training_section(flat),
        "decoding": {
            "beam": flat.beam_width,
            "length_penalty": flat.length_penalty_weight,
            "max_length": flat.max_decode_length,
        },
    }


def _model_section(flat: FlatConfig) -> dict[str, Any]:
    return {
        "hidden_size": flat.hidden_size,
        "ffn_size": flat.intermediate_size,
        "heads": flat.num_attention_heads,
        "encoder_layers": flat.num_hidden_layers,
        "decoder_layers": flat.num_hidden_layers,
        "dropout": flat.hidden_dropout_prob,
        "ffn_dropout": flat.hidden_dropout_prob,
        "attention_dropout": flat.attention_probs_dropout_prob,
        "activation": "gelu_tanh" if flat.hidden_act == "gelu" else "relu",
        "norm_epsilon": 1e-7,
        "positions": "sinusoidal_inclusive",
        "max_positions": flat.max_position_embeddings,
    }


def _training_section(flat: FlatConfig) -> dict[str, Any]:
    schedule = flat.lr_schedule
    # ModelZoo counts micro-batches here, and mindseq counts updates.
    checkpoint_interval = max(flat.save_checkpoint_steps // flat.accumulation_steps, 1)
    return {
        "pairs_per_batch": flat.batch_size,
        "pairs_per_update": flat.batch_size * flat.accumulation_steps * flat.device_num,
        "max_epochs": flat.epoch_size,
        "precision": "fp32" if flat.compute_type == "mstype.float32" else "auto",
        "label_smoothing": flat.label_smoothing,
        "optimizer": {
            "name": "adam",
            "learning_rate": schedule.learning_rate
            * (flat.hidden_size * schedule.warmup_steps) ** -0.5,
            "betas": [0.9, flat.optimizer_adam_beta2],
        },
        "schedule": {
            "name": "inverse_sqrt",
            "warmup": schedule.warmup_steps,
            "hold": max(schedule.start_decay_step - schedule.warmup_steps, 0),
            "min_learning_rate": schedule.min_lr,
        },
        "clip": {"name": "norm", "limit": 5.0},
        "loss_scale": {
            "initial": flat.init_loss_scale_value,
            "factor": flat.scale_factor,
            "window": flat.scale_window,
        },
        "checkpoint_every": checkpoint_interval,
        "validate_every": checkpoint_interval,
        "keep_checkpoints": flat.save_checkpoint_num,
    }


def _log_unused_keys(values: dict[str, Any], flat: FlatConfig, origin: str) -> None:
    switches = ("enable_lossscale", "enable_save_ckpt", "do_shuffle")
    groups = (
        (
            logging.INFO,
            "keys for the cloud platform",
            [key for key in values if key in _CLOUD_KEYS],
        ),
        (
            logging.INFO,
            "keys for other ModelZoo scripts",
            [key for key in values if key in _SCRIPT_KEYS],
        ),
        (
            logging.WARNING,
            "switches that are always on",
            [key for key in switches if not getattr(flat, key)],
        ),
        (logging.WARNING, "unknown keys", [key for key in values if key not in KEYS]),
    )
    for level, kind, keys in groups:
        if keys:
            message = "%s is a ModelZoo config. These %s have no effect: %s."
            logger.log(level, message, Path(origin).name, kind, ", ".join(keys))
