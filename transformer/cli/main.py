"""The entry point of the `mindseq` command.

Results go to standard output, and logs go to standard error. An expected error is shown as a
message, without a traceback.
"""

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
    "train": "Train a model from raw text. Run the same command again to resume.",
    "launch": "Train on several devices or machines.",
    "eval": "Compute BLEU, chrF and loss on a test set, or run a suite of tasks.",
    "export": "Write a MINDIR, ONNX or Hugging Face folder, and check it against the model.",
    "average": "Average the last checkpoints of a run into a model.",
    "report": "Write an HTML page with the curves of one or more runs.",
    "import": "Convert a Hugging Face model or a ModelZoo checkpoint into a model folder.",
    "translate": "Translate text, with one output line for each input line.",
    "serve": "Start an HTTP server that translates text.",
    "score": "Print the log-probability of each target line, given its source line.",
    "prepare": "Clean, tokenize and index a corpus, and print a report. `train` also does this.",
    "doctor": "Check that this machine and its device compute correct results.",
}


class _StderrHandler(logging.Handler):
    """Prints log records to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        _print_to_stderr(prefix + record.getMessage())


_HANDLER = _StderrHandler()


def _print_to_stderr(message: str) -> None:
    # A closed terminal must not prevent a run from saving its checkpoint.
    with contextlib.suppress(OSError):
        tqdm.write(message, file=sys.stderr)
        sys.stderr.flush()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, print its error message if there is one, and return its exit status."""
    status, message = run_command(arguments)
    if message:
        _print_to_stderr(message)
    return status


def run_command(arguments: Sequence[str] | None) -> tuple[int, str]:
    """Run a command, and return its exit status and its error message, which may be empty."""
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _build_parser(arguments).parse_args(arguments)
    return run_with_error_handling(lambda: options.run(options))


def run_with_error_handling(action: Callable[[], tuple[int, str] | None]) -> tuple[int, str]:
    """Call `action` with logging turned on, and return an exit status and an error message."""
    os.environ.setdefault("GLOG_v", "3")  # Show MindSpore's errors, but not its warnings.
    logger = logging.getLogger("transformer")
    previous_level = logger.level
    previous_handlers = logger.handlers
    logger.setLevel(logging.INFO)
    logger.handlers = [handler for handler in previous_handlers if handler is not _HANDLER]
    logger.handlers.append(_HANDLER)
    try:
        with explain_out_of_memory(_MEMORY_ADVICE):
            return action() or (0, "")
    except (UserError, RunError) as error:
        return error.exit_status, f"error: {error}"
    except Interrupted as error:
        return error.exit_status, str(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT, "Interrupted."
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE, ""
    except OSError as error:
        if error.filename is None:
            raise
        return 2, f"error: cannot use {error.filename}: {error.strerror}. Check that path."
    finally:
        logger.handlers = previous_handlers
        logger.setLevel(previous_level)


def _build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    """Build the parser. It imports only the chosen command, so that `--help` is fast."""
    parser = argparse.ArgumentParser(
        prog="mindseq", description="Sequence-to-sequence Transformers with MindSpore."
    )
    parser.add_argument("--version", action="version", version=f"mindseq {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in arguments[:1]:
            module_name = f"{name}_" if keyword.iskeyword(name) else name
            module = importlib.import_module(f"transformer.cli.commands.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
