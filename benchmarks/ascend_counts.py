"""Count what one update asks an NPU to do, on MindSpore's Ascend back end over the emulator.

    python benchmarks/ascend_counts.py
    python benchmarks/ascend_counts.py --chips a2 --layers 1 --histogram --set model.dropout=0

The counts are exact, and need no NPU. They are not times. Each chip costs one graph compile.
"""

from __future__ import annotations

import argparse
import collections
import json
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.npu_emulator import Log, unavailable_reason
from tests.npu_emulator.log import launch_bytes
from tests.npu_emulator.update_counts import TRAINING_CHIPS, UpdateCounts, count_update
from transformer.utils.errors import UserError

TABLE_ROWS: dict[str, Callable[[UpdateCounts], str]] = {
    "launches": lambda counts: f"{counts.launches:,}",
    "of them legacy (aclop)": lambda counts: f"{counts.legacy_launches:,}",
    "of them on the AI CPU": lambda counts: f"{counts.ai_cpu_launches:,}",
    "of them compiled online": lambda counts: f"{counts.online_compiled_launches:,}",
    "host waits": lambda counts: f"{counts.waits:,}",
    "copies within the device": lambda counts: f"{counts.device_copies:,}",
    "bytes that the loss reads and writes": lambda counts: f"{counts.loss_bytes / 1e9:.1f} GB",
    "bytes that all launches read and write": lambda counts: f"{counts.total_bytes / 1e9:.1f} GB",
    "planned device memory": lambda counts: f"{counts.planned_bytes / 1e9:.1f} GB",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--chips", nargs="+", choices=TRAINING_CHIPS, default=TRAINING_CHIPS)
    parser.add_argument("--recipe", default="wmt14_base", help="the name of a file in config/")
    parser.add_argument("--layers", type=int, help="the layers of the encoder and of the decoder")
    parser.add_argument("--rows", type=int, default=32, help="the rows of a micro-batch")
    parser.add_argument("--length", type=int, default=256, help="the tokens of a row")
    parser.add_argument("--micro-batches", type=int, default=1, help="those of one update")
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", dest="overrides"
    )
    parser.add_argument("--histogram", action="store_true", help="list the launches by operator")
    parser.add_argument(
        "--log", metavar="FILE", help="write the events of the update to FILE.CHIP, as JSON lines"
    )
    return parser.parse_args()


def print_histogram(title: str, log: Log) -> None:
    launches: collections.Counter[tuple[str, str]] = collections.Counter()
    sizes: collections.Counter[tuple[str, str]] = collections.Counter()
    for launch in log.launches:
        notes = {
            "legacy": launch["interface"] == "aclop",
            "AI CPU": launch["placement"] == "ai_cpu",
            "compiled online": launch["is_compiled_online"],
        }
        key = launch["name"], ", ".join(note for note, applies in notes.items() if applies)
        launches[key] += 1
        sizes[key] += launch_bytes(launch)
    print(f"{title:<40}{'launches':>9}{'GB':>8}")
    for (name, remark), count in launches.most_common():
        print(f"  {name:<38}{count:>9}{sizes[name, remark] / 1e9:>8.2f}  {remark}".rstrip())
    print(flush=True)


def main() -> None:
    options = parse_arguments()
    if reason := unavailable_reason():
        sys.exit(f"error: {reason}.")
    overrides = options.overrides
    if options.layers is not None:
        layers = [f"model.{stack}_layers={options.layers}" for stack in ("encoder", "decoder")]
        overrides = layers + overrides
    results = {}
    for chip in options.chips:
        try:
            counts = results[chip] = count_update(
                chip,
                overrides,
                recipe=options.recipe,
                rows=options.rows,
                length=options.length,
                micro_batches=options.micro_batches,
            )
        except (UserError, RuntimeError) as error:
            sys.exit(f"error: {error}")
        if options.histogram:
            print_histogram(f"{chip}, the whole update", counts.log)
            print_histogram(f"{chip}, the loss", counts.loss_log)
        if options.log:
            lines = [json.dumps(event) + "\n" for event in counts.log.events]
            Path(f"{options.log}.{chip}").write_text("".join(lines), encoding="utf-8")

    tokens = f"{options.rows * options.micro_batches} × {options.length} tokens"
    title = ", ".join([f"`{options.recipe}`", tokens, "one update", *overrides])
    print(f"| {title} | {' | '.join(results)} |")
    print("|---" * (len(results) + 1) + "|")
    for label, format_cell in TABLE_ROWS.items():
        print(f"| {label} | {' | '.join(map(format_cell, results.values()))} |")


if __name__ == "__main__":
    main()
