"""Run a command over the emulator: python -m tests.npu_emulator --chip a2 mindseq doctor."""

import argparse
import os
import sys

from tests.npu_emulator import environment


def positive_integer(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a positive integer, not {text!r}")
    return int(text)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.npu_emulator",
        description="Run a command with MindSpore's Ascend back end over an emulator of CANN.",
    )
    parser.add_argument("--chip", choices=environment.CARDS, default="a2", help="default: a2")
    parser.add_argument(
        "--no-compute",
        action="store_true",
        help="check and log every call, but compute only small tensors, so that large models run",
    )
    parser.add_argument(
        "--log",
        metavar="FILE",
        help="record every call; the ranks of a job write FILE.rank0, FILE.rank1 and so on",
    )
    parser.add_argument(
        "--cores",
        type=positive_integer,
        default=environment.DEFAULT_CORES,
        help="the number of host cores that MindSpore sees (default: %(default)s)",
    )
    parser.add_argument(
        "--cards",
        type=positive_integer,
        default=environment.DEFAULT_CARDS,
        help="the number of cards in the host (default: %(default)s)",
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="mindseq, python or any program, with arguments"
    )
    options = parser.parse_args()
    if not options.command:
        parser.error("name a command, such as `mindseq doctor`")
    if reason := environment.unavailable_reason():
        sys.exit(f"error: {reason}.")
    command = environment.resolve_command(options.command)
    try:
        variables = environment.emulator_environment(
            options.chip,
            compute=not options.no_compute,
            log=options.log,
            cores=options.cores,
            cards=options.cards,
        )
        # The command replaces this process, so it gets the signals and gives the exit status.
        os.execvpe(command[0], command, variables)
    except OSError as error:
        sys.exit(f"error: {command[0]} cannot start: {error}.")


if __name__ == "__main__":
    main()
