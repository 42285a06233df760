"""`train`: from a configuration to a trained model. MindSpore is loaded as late as can be."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from transformer.config.ignored_keys import check_ignored_keys
from transformer.config.loading import load_config, load_run_config
from transformer.config.schema import Config
from transformer.convert.starting_model import adopt_starting_model, open_starting_model
from transformer.data.prepare.preparation import Preparation
from transformer.data.prepare.report import summarise
from transformer.data.prepared import PreparedData
from transformer.decoding.options import search_options
from transformer.distributed.group import join_group
from transformer.model.lora import trainable_names
from transformer.model.saved_model import ModelCard, StoredModel, save_model
from transformer.runtime.chips import check_device_request, cpu_threads
from transformer.text.tokenizers.modelzoo import NO_VOCABULARY
from transformer.training.callbacks.building import build_callbacks
from transformer.training.checkpoint import resume_checks
from transformer.training.checkpoint.best_model import (
    check_model_is_whole,
    publish_best_model,
    publish_final_model,
)
from transformer.training.logging.guarded_logger import GuardedLogger
from transformer.training.optimizers.groups import groups_of
from transformer.training.resolved_config import model_card
from transformer.training.run_folder import RunFolder
from transformer.training.run_progress import RunProgress
from transformer.training.shared_folder import check_folder_is_shared
from transformer.utils.errors import UserError
from transformer.utils.out_of_memory import explain_out_of_memory

logger = logging.getLogger(__name__)

_MEMORY_ADVICE = (
    "Lower training.tokens_per_batch, which changes the speed but not the result. If it is already "
    "one row, set training.recompute: true, lower data.max_length, or use a smaller model."
)


def train(config: Config | str | os.PathLike[str]) -> Path:
    """Train, or go on training, the run that `config` describes. Returns its model folder."""
    started = time.monotonic()
    if not isinstance(config, (Config, str, os.PathLike)):
        raise UserError(
            f"train takes the path of a config or the result of load_config, not "
            f"{type(config).__name__}."
        )
    asked = config if isinstance(config, Config) else load_config(config)
    check_request(asked)
    run = RunFolder(asked.run_dir)
    # First of all: msrun runs this in its scheduler too, which must write nothing.
    group = join_group(asked.device, asked.runtime.deterministic)
    check_folder_is_shared(run, group)
    for may_go_back in (True, False):
        with contextlib.ExitStack() as held:
            if plan := group.run_on_leader(functools.partial(_plan_training, asked, run, held)):
                from transformer.training.loop import CheckpointDiverged, run_training

                planned = Config.model_validate(plan["config"])
                try:
                    with explain_out_of_memory(_MEMORY_ADVICE):
                        run_training(planned, run, group, plan["update"], started, may_go_back)
                except CheckpointDiverged:
                    continue
        break
    return run.model


def check_request(config: Config) -> None:
    """Refuse what shows without reading the corpus or loading MindSpore."""
    training = config.training
    if not (training.max_updates or training.max_epochs or training.max_minutes):
        raise UserError(
            "nothing would end this run. Set training.max_updates, training.max_epochs or "
            "training.max_minutes."
        )
    check_device_request(config.device, training.precision)
    check_ignored_keys(config)
    RunFolder(config.run_dir).check_is_run_folder()


def prepare_run(config: Config) -> PreparedData:
    """Do now what `train` would do before it needs a device."""
    with contextlib.ExitStack() as held:
        data = _open_run(config, RunFolder(config.run_dir), held).data
    _warn_about(data.report())
    return data


class _OpenRun(NamedTuple):
    config: Config
    data: PreparedData
    progress: RunProgress
    identity: dict[str, Any] | None  # of the checkpoint that it goes on from
    start: StoredModel | None


def _open_run(config: Config, run: RunFolder, held: contextlib.ExitStack) -> _OpenRun:
    """Check the corpus, claim the folder for as long as `held`, and prepare the data."""
    run.check_is_run_folder()
    run.check_is_idle()
    if config.data.is_sample:
        logger.info(
            "No corpus is named, so this is the built-in sample task: English to German numbers, "
            "dates and times."
        )
    start = _open_start(config, run) if config.finetune.model else None
    config = adopt_starting_model(config, start.card) if start else config
    preparation = Preparation(
        config, run.data, cpu_threads(), start.card.tokenizers if start else None
    )
    held.enter_context(run.claim())

    checkpoint = run.checkpoints.load_newest()
    if checkpoint is None:
        if run.model.exists():
            raise UserError(
                f"{run.path} has a model but no checkpoint to go on from, and a new start would "
                "replace that model. Start a new run with --run-dir."
            )
        return _OpenRun(config, preparation.finish(), RunProgress(), None, start)
    identity = checkpoint.state["identity"]
    config = resume_checks.restore_requests(config, identity)
    preparation.use_settings(config)
    if start and config.finetune.model != identity["config"].get("finetune.model"):
        resume_checks.check_same_start(config, start)
    resume_checks.check_resumable(config, preparation.recipe, identity)
    data = preparation.finish(is_trained_on=True, trained_recipe=identity["recipe"])
    resume_checks.check_same_tokens(data, identity)
    return _OpenRun(
        config, data, RunProgress.from_state_dict(checkpoint.state["progress"]), identity, start
    )


def _open_start(config: Config, run: RunFolder) -> StoredModel:
    """Once a run has trained, only its own copy is sure to be what it started from."""
    if not run.checkpoints.updates():
        return open_starting_model(config)
    if not run.start.is_dir():
        raise UserError(
            f"cannot resume {run.path}: finetune.model is set, but the run has no start folder. "
            "Undo the change, restore that folder, or start a new run with --run-dir."
        )
    return open_starting_model(config, run.start)


def _plan_training(
    asked: Config, run: RunFolder, held: contextlib.ExitStack
) -> dict[str, Any] | None:
    """The config to train with and the update to go on from, or None if the run is finished."""
    finished = f"The run in {run.path} is already finished. For a new one, pass --run-dir"
    if run.was_finished() and run.model.exists() and not run.checkpoints.updates():
        check_model_is_whole(run)
        logger.info("%s.", finished)
        return None
    config, data, progress, identity, start = _open_run(asked, run, held)
    if start and start.folder != run.start:  # for the other machines, and for every resume
        save_model(run.start, start.card, start.read_weights())
    run.checkpoints.set_aside_after(progress.update, ".damaged")
    limits = progress.limits_reached(config.training)
    is_stopped = (
        progress.stop_reason and identity and resume_checks.has_same_callbacks(config, identity)
    )
    if (limits or is_stopped) and progress.validated_at == progress.update:
        assert identity is not None
        trained_with = load_run_config(run.config) if run.config.exists() else config
        average_last = identity["config"].get("training.average_last")
        if average_last != config.training.average_last:
            logger.warning("training.average_last comes too late. Use `mindseq average`.")
        publish_final_model(run, trained_with, data, progress, average_last)
        check_model_is_whole(run)
        raised = " ".join(f"--set training.{key}={2 * math.ceil(at)}" for key, at in limits.items())
        way_on = f"raise its limit, as in {raised}"
        if is_stopped:
            way_on = f"change the callback that ended it because {progress.stop_reason}"
        logger.info("%s; to go on with it, %s.", finished, way_on)
        return None
    _check_parts(config, model_card(run, config, data))
    report = data.report()
    logger.info("%s. `mindseq prepare` prints the whole report.", summarise(report))
    _warn_about(report)
    if not data.tokenizers.target.has_text:
        logger.warning("%s", NO_VOCABULARY)
    if identity:
        resume_checks.log_changes(config, identity)
        publish_best_model(run, config, data, progress)
    return {"config": config.model_dump(mode="json"), "update": progress.update}


def _check_parts(config: Config, card: ModelCard) -> None:
    search_options(card)
    groups_of(trainable_names(card.spec, config.finetune), config.training.optimizer)
    for callback in build_callbacks(config).values():
        callback.check(config, card)
    for options in config.loggers.values():
        GuardedLogger.check(options)


def _warn_about(report: dict[str, Any]) -> None:
    for warning in report["warnings"]:
        logger.warning("%s", warning)
