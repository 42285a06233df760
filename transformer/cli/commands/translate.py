"""`mindseq translate`"""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path

from transformer.cli import flags
from transformer.cli.line_input import LineInput
from transformer.cli.models import (
    load_translator,
    open_chosen_models,
)
from transformer.cli.output import open_output
from transformer.decoding.options import search_options
from transformer.text.line_warnings import line_warnings
from transformer.text.lines import is_blank, replace_line_breaks
from transformer.translation.open_engine import shared_card
from transformer.translation.translator import Translation
from transformer.utils.errors import UserError
from transformer.utils.progress_bar import ProgressBar
from transformer.utils.text_files import iter_lines

_BATCHES_AT_A_TIME = 32  # their lines are sorted by length together, and written before the next


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flag(parser, required=True)
    parser.add_argument("--input", metavar="F", help="default: standard input")
    parser.add_argument("--output", metavar="F", help="default: standard output")
    parser.add_argument("--jsonl", action="store_true", help="JSON lines: exact text and scores")
    parser.add_argument("--n-best", type=int, default=1, metavar="N", help="implies --jsonl")
    parser.add_argument("--shard", metavar="I/N", help="only part I of N, from 1/N to N/N")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--target-prefix", metavar="TEXT", help="each output starts with it")
    start.add_argument(
        "--target-prefixes", metavar="F", help="the same, a line for each input line"
    )
    flags.add_text_flags(parser)
    flags.add_device_flags(parser)
    flags.add_decoding_flags(parser)


def run(options: argparse.Namespace) -> None:
    decoding = flags.decoding_options(options)
    stored = open_chosen_models(options)
    card = shared_card(stored)
    batch_size = search_options(card, options.n_best, **decoding).batch_size
    card.check_tag(options.tag)
    source = LineInput(options.input, flags.text_encoding(options), options.shard)
    prefixes = _Prefixes(options, source.total)
    as_line = _as_json if options.jsonl or options.n_best > 1 else _as_plain_text
    with open_output(options.output, options.input, options.target_prefixes) as output:
        translator = load_translator(options, stored)
        # On a screen, the translations show the progress themselves.
        shown = not (output.isatty() or source.is_terminal)
        with line_warnings(), ProgressBar("Translating", "lines", source.count, shown) as progress:
            for number, lines in source.groups(_BATCHES_AT_A_TIME * batch_size):
                found = translator.translate_n_best(
                    lines,
                    options.n_best,
                    **decoding,
                    tag=options.tag,
                    target_prefix=prefixes.take(number, len(lines)),
                    first_line_number=number,
                )
                output.write("".join(f"{as_line(one)}\n" for one in found).encode())
                output.flush()
                progress.advance(len(lines))
        prefixes.check_all_are_taken()


class _Prefixes:
    """They are short, and are held all at once."""

    def __init__(self, options: argparse.Namespace, lines: int | None) -> None:
        self._one, self._file = options.target_prefix, options.target_prefixes
        self._each = self._file and list(iter_lines(Path(self._file), flags.text_encoding(options)))
        self._lines = lines or 0
        if lines is not None:
            self.check_all_are_taken()

    def take(self, first_number: int, count: int) -> str | list[str] | None:
        self._lines = max(self._lines, first_number - 1 + count)
        if self._file and self._lines > len(self._each):
            self.check_all_are_taken()
        return self._each[first_number - 1 : first_number - 1 + count] if self._file else self._one

    def check_all_are_taken(self) -> None:
        """Blank lines at the file's end may be spare."""
        if self._file and (
            self._lines > len(self._each) or not all(map(is_blank, self._each[self._lines :]))
        ):
            raise UserError(
                f"{self._file} has {len(self._each)} lines, but the input has {self._lines} or "
                "more. Give one for each, which may be blank."
            )


def _as_plain_text(translations: list[Translation]) -> str:
    return replace_line_breaks(translations[0].text)


def _as_json(translations: list[Translation]) -> str:
    record = {**translations[0]._asdict(), "n_best": [one._asdict() for one in translations]}
    line = json.dumps(record, ensure_ascii=False)
    # JSON lets these stand unescaped, but many readers end a line at them.
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line)
