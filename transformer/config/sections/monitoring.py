"""The options of each callback and logger."""

import re
from typing import Annotated, Any, ClassVar, Literal, Optional, Union

from pydantic import BeforeValidator, Field

from transformer.config.fields import Count, Names, Number, Positive
from transformer.config.lengths import Length, PositiveLength, parse_length
from transformer.config.registry import PartConfig, built_by, kind


def _count_or_length(given: Any) -> Any:
    if not parse_length(given)[0]:
        raise ValueError("should be greater than 0")
    return given if re.search("[a-df-z%]", str(given)) else int(parse_length(given)[0])


@kind("callback")
class CallbackConfig(PartConfig):
    pass


@built_by("training.callbacks.monitors:RateMonitor")
class RateMonitorConfig(CallbackConfig):
    """Logs the learning rate of each of the optimizer's groups, as `lr/<group>`."""

    name: str = "lr_monitor"


@built_by("training.callbacks.monitors:SpeedMonitor")
class SpeedMonitorConfig(CallbackConfig):
    """Logs real target tokens, updates and matmul operations a second, under `speed/`."""

    spellings: ClassVar = {"gpu_flops_available": "peak_flops", "window_size": "window"}

    name: str = "speed_monitor"
    window: Count = 100  # The updates that it averages over, or else one row's worth.
    peak_flops: Optional[Positive] = None  # Of one device. With it, `utilisation` is logged too.


@built_by("training.callbacks.monitors:MemoryMonitor")
class MemoryMonitorConfig(CallbackConfig):
    """Logs the host's resident and peak megabytes, under `memory/`."""

    name: str = "memory_monitor"


@built_by("training.callbacks.monitors:OptimizerMonitor")
class OptimizerMonitorConfig(CallbackConfig):
    """Logs the norms of each weight, its gradient before clipping and its step, under `norm/`."""

    spellings: ClassVar = {"batch_log_interval": "every"}

    name: str = "optimizer_monitor"
    every: PositiveLength = 100  # It reads all weights, in the first row after each of these.


@built_by("training.callbacks.monitors:TimeLeft", "runtime_estimator")
class TimeLeftConfig(CallbackConfig):
    """Logs `seconds_left`, with the validations to come."""

    name: str = "time_left"


@built_by("training.callbacks.monitors:Differences", "fdiff_metrics")
class DifferencesConfig(CallbackConfig):
    """Logs each metric's change since the row before, as `<metric>_fdiff`."""

    spellings: ClassVar = {"diff_train_metrics": "training", "diff_eval_metrics": "validation"}

    name: str = "differences"
    training: bool = False  # Of `loss` and `grad_norm`.
    validation: bool = True  # Of all that a validation measures.


@built_by("training.callbacks.samples_and_snapshots:SampleTranslations", "generate_callback")
class SampleTranslationsConfig(CallbackConfig):
    """Translates a few sentences, for the log, the loggers and `samples.jsonl`."""

    spellings: ClassVar = {"prompts": "sources", "interval": "every"}

    name: str = "sample_translations"
    sources: Optional[Names] = None  # By default, the first three of the validation set.
    every: PositiveLength = 100  # It runs in the first row after each of these.
    max_length: Count = 128  # Tokens.


@built_by("training.callbacks.control:EarlyStopping", "early_stopper")
class EarlyStoppingConfig(CallbackConfig):
    """Ends the run when a metric of the validation has stopped improving."""

    name: str = "early_stopping"
    monitor: str = "bleu"  # A field of the validation row.
    better: Literal["auto", "higher", "lower"] = "auto"  # `auto` is lower for a loss and for TER.
    # Validations with no improvement; or, with a unit, a length such as `10ep` or `500ba`.
    patience: Annotated[Union[int, str], BeforeValidator(_count_or_length)] = 5
    min_delta: Number = 0.0  # A gain of no more than this is none.


@built_by("training.callbacks.control:RateScaling")
class RateScalingConfig(CallbackConfig):
    """Multiplies every learning rate, as one may want after a resume."""

    name: str = "global_lr_scaling"
    lr_scale: Positive  # A decay by the `schedule` stays as it is.


@built_by("training.callbacks.control:LayerFreezing")
class LayerFreezingConfig(CallbackConfig):
    """Holds some weights still. Unlike `finetune.freeze` it may change at a resume.

    Their gradients are still computed, and count in the norm that is clipped.
    """

    spellings: ClassVar = {"layer_names": "match"}

    name: str = "layer_freezing"
    match: Names  # Patterns, as in `finetune.freeze`.
    start: Length = 0  # They are frozen after this.
    end: Optional[PositiveLength] = None  # They thaw after this.


@built_by("training.callbacks.control:ScheduledCollection")
class ScheduledCollectionConfig(CallbackConfig):
    """Collects Python's garbage on all ranks at once, so that none holds the others up."""

    spellings: ClassVar = {"batch_interval": "every"}

    name: str = "scheduled_gc"
    every: PositiveLength = 1000  # Between collections.


@built_by("training.callbacks.samples_and_snapshots:SingleFileModels", "mono_checkpoint_saver")
class SingleFileConfig(CallbackConfig):
    """At each checkpoint, writes `snapshots/update-N.safetensors`: a whole model, for `--model`."""

    name: str = "single_file_model"
    keep: Optional[Count] = None  # Only the newest; by default all.


@built_by("training.callbacks.samples_and_snapshots:HuggingFaceFolders", "hf_checkpointer")
class HuggingFaceFolderConfig(SingleFileConfig):
    """At each checkpoint, writes `snapshots/update-N-hf/` for transformers."""

    name: str = "huggingface_folder"


@kind("logger")
class LoggerConfig(PartConfig):
    pass


@built_by("training.logging.service_loggers:TensorBoardLogger")
class TensorBoardConfig(LoggerConfig):
    """Event files. Needs the extra `tensorboard`."""

    name: str = "tensorboard"
    log_dir: Optional[str] = None  # By default the run's `tensorboard/`.


@built_by("training.logging.service_loggers:MlflowLogger")
class MlflowConfig(LoggerConfig):
    """An MLflow run, which a resume goes on with. Needs the extra `mlflow`."""

    name: str = "mlflow"
    # By default `MLFLOW_TRACKING_URI`, or else the SQLite file `mlflow/mlflow.db` in the run.
    tracking_uri: Optional[str] = None
    experiment_name: str = "mindseq"  # It is made if need be.
    run_name: Optional[str] = None  # By default the name of the run's folder.
    tags: dict[str, str] = Field(default={})  # Of the run.


@built_by("training.logging.service_loggers:WandbLogger")
class WandbConfig(LoggerConfig):
    """A Weights & Biases run, with its files in the run's `wandb/`. Needs the extra `wandb`."""

    name: str = "wandb"
    project: str = "mindseq"  # It is made if need be.
    entity: Optional[str] = None  # A user or a team.
    group: Optional[str] = None  # Of runs.
    run_name: Optional[str] = None  # By default the name of the run's folder.
    tags: list[str] = Field(default=[])  # Of the run.
    mode: Optional[Literal["online", "offline"]] = None  # By default `WANDB_MODE`, or online.


@built_by("training.logging.base_logger:MemoryLogger", "inmemory", "in_memory_logger")
class MemoryLoggerConfig(LoggerConfig):
    """Keeps everything for `transformer.MemoryLogger.records(run_dir)`."""

    name: str = "in_memory"
