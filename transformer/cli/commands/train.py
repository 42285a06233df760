"""`mindseq train` trains a model on one device, or resumes its run."""

from __future__ import annotations

import argparse

from transformer.cli.flags import add_config_flags, add_device_flags, config_from
from transformer.config.schema import Config
from transformer.training.train import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    add_device_flags(parser)


def training_config(options: argparse.Namespace) -> Config:
    """Load the config, with `--device` and `--precision` applied."""
    return config_from(
        options, **{"device": options.device, "training.precision": options.precision}
    )


def run(options: argparse.Namespace) -> None:
    train(training_config(options))
