"""The flat YAML of ModelZoo's Transformer, put into our keys."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal, Optional

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from transformer.config.error_messages import complaint
from transformer.config.fields import Count, Fraction, Integer, Number, Positive, Section
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

Flag = Annotated[bool, BeforeValidator(lambda value: str(value).lower())]  # spelt "true" too


class _Schedule(Section):
    """ModelZoo has these in its code."""

    learning_rate: Positive = 2.0
    warmup_steps: Count = 8000
    start_decay_step: Integer = 16000
    min_lr: Number = 0.0


class FlatConfig(BaseModel):
    """The keys that have an effect, with the values of ModelZoo's large model as defaults."""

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
    # These can only be true here, and are reported if they are not.
    enable_lossscale: Flag = True
    enable_save_ckpt: Flag = True
    do_shuffle: Flag = True


_CLOUD_KEYS = (
    *("enable_modelarts", "data_url", "train_url", "checkpoint_url", "output_path", "load_path"),
    "enable_profiling",
)
_SCRIPT_KEYS = (  # of ModelZoo's other scripts, or what packing and the launcher make needless
    *("transformer_network", "initializer_range", "dtype", "distribute", "bucket_boundaries"),
    *("data_file", "model_file", "batch_size_ev", "file_name"),
    *("hidden_dropout_prob_ev", "attention_probs_dropout_prob_ev", "file_format", "result_dir"),
    *("result_path", "input_file", "num_splits", "clip_to_max_len", "max_seq_length", "bucket"),
)
KEYS = (*FlatConfig.model_fields, *_CLOUD_KEYS, *_SCRIPT_KEYS, "data_file_name", "output_file")
PATH_KEYS = ("data_path", "vocab_file", "checkpoint_path", "save_checkpoint_path")


def is_flat_config(content: Any) -> bool:
    marks = {"transformer_network", "num_hidden_layers"}
    return isinstance(content, dict) and bool(marks & content.keys())


def convert(given: dict[str, Any], origin: str, reports: bool) -> dict[str, Any]:
    """`given` has absolute paths."""
    try:
        flat = FlatConfig.model_validate(
            {key: given[key] for key in given if given[key] not in ("", None)}
        )
    except ValidationError as error:
        finding = error.errors()[0]
        key, problem = ".".join(map(str, finding["loc"])), complaint(finding)
        raise UserError(f"{origin}: {key} {problem}, not {finding['input']!r}.") from None
    if reports:
        _report(given, flat, origin)
    kind = flat.device_target.lower()
    folder = flat.save_checkpoint_path
    return {
        "run_dir": None if folder in (None, "./") else f"{folder}/{Path(origin).stem}",
        "device": f"{kind}:{flat.device_id}" if flat.device_id and kind != "cpu" else kind,
        "data": {
            "train": {"modelzoo": {"mindrecord": flat.data_path}} if flat.data_path else {},
            "max_length": min(flat.seq_length, flat.max_position_embeddings),
            # The same pairs as in ModelZoo, which cleans nothing.
            "clean": dict.fromkeys(("copies", "wrong_script", "duplicates", "length_ratio"), False),
        },
        "tokenizer": {"vocab_size": flat.vocab_size, "vocab": flat.vocab_file},
        "model": _model(flat),
        "finetune": {"model": flat.checkpoint_path},
        "training": _training(flat),
        "decoding": {
            "beam": flat.beam_width,
            "length_penalty": flat.length_penalty_weight,
            "max_length": flat.max_decode_length,
        },
    }


def _model(flat: FlatConfig) -> dict[str, Any]:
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


def _training(flat: FlatConfig) -> dict[str, Any]:
    schedule = flat.lr_schedule
    period = max(flat.save_checkpoint_steps // flat.accumulation_steps, 1)  # it counts batches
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
        "checkpoint_every": period,
        "validate_every": period,
        "keep_checkpoints": flat.save_checkpoint_num,
    }


def _report(given: dict[str, Any], flat: FlatConfig, origin: str) -> None:
    switches = ("enable_lossscale", "enable_save_ckpt", "do_shuffle")
    groups = (
        (logging.INFO, "keys for the cloud platform", [key for key in given if key in _CLOUD_KEYS]),
        (logging.INFO, "keys of its other scripts", [key for key in given if key in _SCRIPT_KEYS]),
        (
            logging.WARNING,
            "switches that are always on",
            [key for key in switches if not getattr(flat, key)],
        ),
        (logging.WARNING, "unknown keys", [key for key in given if key not in KEYS]),
    )
    for level, kind, keys in groups:
        if keys:
            message = "%s is a ModelZoo config. These %s have no effect: %s."
            logger.log(level, message, Path(origin).name, kind, ", ".join(keys))
