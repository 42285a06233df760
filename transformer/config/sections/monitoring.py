"""The config keys of each built-in callback and logger."""

import re
from typing import Annotated, Any, ClassVar, Literal, Optional, Union

from pydantic import BeforeValidator, Field, field_validator

from transformer.config.fields import Count, Names, Number, Positive
from transformer.config.lengths import Length, PositiveLength, parse_length
from transformer.config.registry import PartConfig, built_by, kind


def _count_or_length(value: Any) -> Any:
    """Return a plain number as an int, and a length with a unit unchanged."""
    if not parse_length(value)[0]:
        raise ValueError("should be greater than 0")
    has_unit = re.search("[a-df-z%]", str(value))  # An "e" alone is an exponent, as in 1e3.
    return value if has_unit else int(parse_length(value)[0])


@kind("callback")
class CallbackConfig(PartConfig):
    """A callback adds an action to training, such as logging a metric or stopping early."""


@built_by("training.callbacks.monitors:LearningRateMonitor")
class RateMonitorConfig(CallbackConfig):
    """This callback logs the learning rate of each weight group, as `lr/<group>`."""

    name: str = "lr_monitor"


@built_by("training.callbacks.monitors:SpeedMonitor")
class SpeedMonitorConfig(CallbackConfig):
    """This callback logs the training speed, under `speed/`.

    It logs updates per second, target tokens per second (without padding) and matmul FLOPs per
    second.
    """

    spellings: ClassVar = {"gpu_flops_available": "peak_flops", "window_size": "window"}

    name: str = "speed_monitor"
    # The speed is averaged over this many updates, or over `training.log_every` updates if that is
    # more.
    window: Count = 100
    # One device can do at most this many FLOPs per second. If this key is set, the callback also
    # logs `speed/utilisation`.
    peak_flops: Optional[Positive] = None


@built_by("training.callbacks.monitors:MemoryMonitor")
class MemoryMonitorConfig(CallbackConfig):
    """This callback logs the current and the peak host memory in megabytes, under `memory/`."""

    name: str = "memory_monitor"


@built_by("training.callbacks.monitors:OptimizerMonitor")
class OptimizerMonitorConfig(CallbackConfig):
    """This callback logs three norms for each weight, under `norm/`.

    They are the norms of the weight, of its gradient before clipping, and of its optimizer step.
    """

    spellings: ClassVar = {"batch_log_interval": "every"}

    name: str = "optimizer_monitor"
    # The callback reads all weights at this interval, and adds the norms to the next logged row.
    every: PositiveLength = 100


@built_by("training.callbacks.monitors:TimeLeftMonitor", "runtime_estimator")
class TimeLeftConfig(CallbackConfig):
    """This callback logs the estimated remaining time, as `seconds_left`.

    The estimate includes the remaining validations.
    """

    name: str = "time_left"


@built_by("training.callbacks.monitors:DifferenceMonitor", "fdiff_metrics", "fdiff")
class DifferencesConfig(CallbackConfig):
    """This callback logs how much each metric changed since its last value, as `<metric>_fdiff`."""

    spellings: ClassVar = {"diff_train_metrics": "training", "diff_eval_metrics": "validation"}

    name: str = "differences"
    training: bool = False  # If true, the changes of `loss` and `grad_norm` are logged.
    validation: bool = True  # If true, the changes of all validation metrics are logged.


@built_by("training.callbacks.sample_translations:SampleTranslations", "generate_callback")
class SampleTranslationsConfig(CallbackConfig):
    """This callback translates a few sentences during training.

    The translations are written to the log, to the loggers and to `samples.jsonl`.
    """

    spellings: ClassVar = {"prompts": "sources", "interval": "every"}

    name: str = "sample_translations"
    # The callback translates these sentences. The default is the first three sources of the
    # validation set.
    sources: Optional[Names] = None
    # The callback translates at this interval, when the next row of metrics is logged.
    every: PositiveLength = 100
    max_length: Count = 128  # Each translation has at most this many tokens.


@built_by("training.callbacks.early_stopping:EarlyStopping", "early_stopper")
class EarlyStoppingConfig(CallbackConfig):
    """This callback ends the run when a validation metric has stopped improving."""

    name: str = "early_stopping"
    # The callback watches this field of the validation rows in `metrics.jsonl`.
    monitor: str = "bleu"
    # This key says whether a higher or a lower value is better. `auto` means lower for a loss and
    # for TER, and higher for other metrics.
    better: Literal["auto", "higher", "lower"] = "auto"
    # The run ends after this many validations without an improvement. A value with a unit, such as
    # `10ep` or `500ba`, is a length of training instead.
    patience: Annotated[Union[int, str], BeforeValidator(_count_or_length)] = 5
    # The metric must improve by more than this amount to count as an improvement.
    min_delta: Number = 0.0


@built_by("training.callbacks.lr_scaling:LearningRateScaling")
class RateScalingConfig(CallbackConfig):
    """This callback multiplies every learning rate by a constant, for example after a resume."""

    name: str = "global_lr_scaling"
    # Every learning rate is multiplied by this factor. Weight decay with `decay_by: schedule` is
    # not affected.
    lr_scale: Positive


@built_by("training.callbacks.layer_freezing:LayerFreezing")
class LayerFreezingConfig(CallbackConfig):
    """This callback freezes some weights for all or part of the run.

    Unlike `finetune.freeze`, its settings may change when you resume. The gradients of the frozen
    weights are still computed, and they are included in the norm for gradient clipping.
    """

    spellings: ClassVar = {"layer_names": "match"}

    name: str = "layer_freezing"
    # Weights whose names match one of these patterns are frozen. The patterns work as in
    # `finetune.freeze`.
    match: Names
    start: Length = 0  # The weights are frozen from this point of the run.
    # The weights are trained again from this point of the run. By default they stay frozen.
    end: Optional[PositiveLength] = None


@built_by("training.callbacks.garbage_collection:ScheduledGarbageCollection")
class ScheduledCollectionConfig(CallbackConfig):
    """This callback runs Python's garbage collector on all ranks at the same time.

    Otherwise each rank pauses at a different time, and the other ranks must wait for it.
    """

    spellings: ClassVar = {"batch_interval": "every"}

    name: str = "scheduled_gc"
    every: PositiveLength = 1000  # The garbage collector runs at this interval.


@built_by(
    "training.callbacks.snapshots:SingleFileSnapshots", "mono_checkpoint_saver", "mono_ckpt_saver"
)
class SingleFileConfig(CallbackConfig):
    """This callback writes `snapshots/update-N.safetensors` at each checkpoint.

    The file holds a complete model, which you can pass to `--model`.
    """

    spellings: ClassVar = {"batch_interval": "every", "save_folder": "folder"}

    name: str = "single_file_model"
    # A snapshot is written at this interval, instead of at each checkpoint.
    every: Optional[PositiveLength] = None
    # The snapshots are written to this local folder instead of `snapshots`. A relative path starts
    # from the run folder.
    folder: Optional[str] = None
    # Only this many of the newest snapshots are kept. By default all snapshots are kept.
    keep: Optional[Count] = None

    @field_validator("folder")
    @classmethod
    def _refuse_url(cls, folder: str) -> str:
        if "://" in folder:
            raise ValueError("should be a local folder, because snapshots are not uploaded")
        return folder


@built_by("training.callbacks.snapshots:HuggingFaceSnapshots", "hf_checkpointer")
class HuggingFaceFolderConfig(SingleFileConfig):
    """This callback writes `snapshots/update-N-hf/` at each checkpoint.

    The transformers library can load this folder.
    """

    name: str = "huggingface_folder"


@kind("logger")
class LoggerConfig(PartConfig):
    """A logger sends the metrics and the sample translations of a run to another tool."""


@built_by("training.logging.tensorboard_logger:TensorBoardLogger")
class TensorBoardConfig(LoggerConfig):
    """This logger writes TensorBoard event files.

    It needs the optional packages of the pip extra `tensorboard`.
    """

    name: str = "tensorboard"
    # The event files are written to this folder. The default is `tensorboard/` in the run folder.
    log_dir: Optional[str] = None


@built_by("training.logging.mlflow_logger:MlflowLogger")
class MlflowConfig(LoggerConfig):
    """This logger writes to an MLflow run.

    It needs the optional packages of the pip extra `mlflow`.

    When you resume training, the logger continues the same MLflow run.
    """

    name: str = "mlflow"
    # MLflow stores the run at this URI. The default is the value of `MLFLOW_TRACKING_URI`, or else
    # the SQLite file `mlflow/mlflow.db` in the run folder.
    tracking_uri: Optional[str] = None
    # The run belongs to this MLflow experiment, which is created if it does not exist.
    experiment_name: str = "mindseq"
    # MLflow shows the run under this name. The default is the name of the run folder.
    run_name: Optional[str] = None
    tags: dict[str, str] = Field(default={})  # These tags are added to the MLflow run.


@built_by("training.logging.wandb_logger:WandbLogger")
class WandbConfig(LoggerConfig):
    """This logger writes to a Weights & Biases (W&B) run.

    It needs the optional packages of the pip extra `wandb`.

    Its local files are in `wandb/` in the run folder.
    """

    name: str = "wandb"
    # The run belongs to this W&B project, which is created if it does not exist.
    project: str = "mindseq"
    entity: Optional[str] = None  # This W&B user or team owns the run.
    group: Optional[str] = None  # W&B shows the run in this group of runs.
    # W&B shows the run under this name. The default is the name of the run folder.
    run_name: Optional[str] = None
    tags: list[str] = Field(default=[])  # These tags are added to the W&B run.
    # `online` uploads the metrics, and `offline` only writes local files. The default is the value
    # of `WANDB_MODE`, or else `online`.
    mode: Optional[Literal["online", "offline"]] = None


@built_by("training.logging.memory_logger:MemoryLogger", "inmemory", "in_memory_logger")
class MemoryLoggerConfig(LoggerConfig):
    """This logger keeps its records in memory.

    Read them in Python with `transformer.MemoryLogger.records(run_dir)`.
    """

    name: str = "in_memory"
