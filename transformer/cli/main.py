"""The `mindseq` command: results on standard output, logs on standard error, no tracebacks."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import keyword
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence

from tqdm import tqdm

from transformer import __version__
from transformer.utils.errors import Interrupted, RunError, UserError
from transformer.utils.out_of_memory import explain_out_of_memory

_MEMORY_ADVICE = "Lower --batch-size, --beam or --max-length, or use a smaller model."
_COMMANDS = {
    "train": "train a model from raw text; run it again to resume",
    "launch": "train on several devices or machines",
    "eval": "BLEU, chrF and loss on a test set, or a suite of tasks",
    "export": "write a MINDIR, ONNX or Hugging Face folder, checked against the model",
    "average": "make a model of the mean of a run's last checkpoints",
    "report": "one page with the curves of one or more runs",
    "import": "make a model folder of a Hugging Face model or a ModelZoo checkpoint",
    "translate": "one line out for each line in",
    "serve": "translate over HTTP",
    "score": "the log-probability of each target line",
    "prepare": "clean, tokenize and index a corpus, and report on it; train does it when needed",
    "doctor": "check this machine and device against known answers",
}


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        _say(prefix + record.getMessage())


_HANDLER = _AboveProgressBar()


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not keep a run from saving
        tqdm.write(message, file=sys.stderr)
        sys.stderr.flush()


def main(arguments: Sequence[str] | None = None) -> int:
    status, message = run_command(arguments)
    if message:
        _say(message)
    return status


def run_command(arguments: Sequence[str] | None) -> tuple[int, str]:
    """The exit status, and the message that explains it."""
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parser(arguments).parse_args(arguments)
    return run_explained(lambda: options.run(options))


def run_explained(work: Callable[[], tuple[int, str] | None]) -> tuple[int, str]:
    """Show the logs of `work`, and turn its failure into a status and a message."""
    os.environ.setdefault("GLOG_v", "3")  # MindSpore's errors, but not its warnings
    logger = logging.getLogger("transformer")
    level, handlers = logger.level, logger.handlers
    logger.setLevel(logging.INFO)
    logger.handlers = [*(one for one in handlers if one is not _HANDLER), _HANDLER]
    try:
        with explain_out_of_memory(_MEMORY_ADVICE):
            return work() or (0, "")
    except (UserError, RunError) as error:
        return error.exit_status, f"error: {error}"
    except Interrupted as error:
        return error.exit_status, str(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT, "Interrupted."
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE, ""
    except OSError as error:
        if error.filename is None:
            raise
        return 2, f"error: cannot use {error.filename}: {error.strerror}. Check that path."
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    """Only the command that is asked for is imported, so that help and errors come quickly."""
    parser = argparse.ArgumentParser(
        prog="mindseq", description="Sequence-to-sequence Transformers with MindSpore."
    )
    parser.add_argument("--version", action="version", version=f"mindseq {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in arguments[:1]:
            module = importlib.import_module(
                f"transformer.cli.commands.{name}{'_' * keyword.iskeyword(name)}"
            )
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
