"""The page itself. It has no script and loads nothing, and all text from a run is escaped."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from transformer.config.fields import flatten
from transformer.config.yaml_files import parse_yaml
from transformer.training.logging.report.curves import COLOURS, Curve, draw
from transformer.training.logging.report.records import Points, Records
from transformer.training.run_folder import RunFolder
from transformer.training.run_progress import has_finite_scores, is_better_than
from transformer.utils.errors import UserError
from transformer.utils.files import write_bytes

GENERATOR = '<meta name="generator" content="mindseq">'

_HEAD = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
{GENERATOR}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 80em;
       margin: 1.5em auto; padding: 0 1em }}
h2 {{ margin-top: 1.6em; border-bottom: 1px solid #ddd }}
.curves {{ display: grid; gap: 1em;
          grid-template-columns: repeat(auto-fill, minmax(min(21em, 100%), 1fr)) }}
figure {{ margin: 0 }}
figcaption {{ font-weight: 600; overflow-wrap: anywhere }}
figcaption small, .note {{ font-weight: 400; color: #666 }}
svg {{ width: 100%; height: auto }}
.table {{ overflow-x: auto }}
table {{ border-collapse: collapse; width: 100% }}
th, td {{ text-align: start; vertical-align: top; padding: .3em .7em;
         border-bottom: 1px solid #eee }}
td {{ white-space: pre-wrap; overflow-wrap: break-word; max-width: 26em }}
pre {{ background: #f6f6f6; padding: 1em; overflow-x: auto; font-size: 13px }}
summary {{ cursor: pointer }}
</style>
"""


def write_report(runs: Sequence[RunFolder], path: Path) -> None:
    places = [os.path.abspath(run.path) for run in runs]
    shared = os.path.commonpath([os.path.dirname(place) for place in places])
    records = [Records(run, os.path.relpath(place, shared)) for run, place in zip(runs, places)]
    title = escape(", ".join(one.title for one in records))
    sections = {
        "Curves": _curves(records),
        "Sample translations": _for_each(records, _samples),
        "Data": _for_each(records, lambda one: _preformatted(one.data_report)),
        "Where the configs differ": _differences(records),
        "Config": _for_each(records, lambda one: _preformatted(one.config)),
    }
    body = "".join(f"<h2>{name}</h2>\n{html}\n" for name, html in sections.items() if html)
    page = f"{_HEAD}<title>{title}</title>\n<h1>{title}</h1>\n{_summary(records)}\n{body}</html>\n"
    write_bytes(path, page.encode(errors="replace"))


def _summary(records: Sequence[Records]) -> str:
    rows = []
    for run, colour in zip(records, itertools.cycle(COLOURS)):
        best: dict[str, Any] = {}
        for row in filter(has_finite_scores, run.validation):
            best = best if best and is_better_than(best, row) else row
        last = run.training[-1] if run.training else {}
        cells = [
            "finished" if run.is_finished else "not finished",
            _number(
                max((row["update"] for row in [*run.training[-1:], *run.validation]), default=0),
                ",",
            ),
            _number(last.get("tokens"), ","),
            _number(last.get("seconds") and last["seconds"] / 60, ".1f"),
            _number(last.get("skipped"), ","),
            _number(best.get("bleu"), ".2f"),
            _number(best.get("valid_loss"), ".3f"),
            _number(best.get("update"), ","),
        ]
        rows.append([f'<span style="color: {colour}">■</span> {escape(run.title)}', *cells])
    columns = ("run", "state", "updates", "target tokens", "minutes of training", "skipped")
    return _table((*columns, "best BLEU", "its loss", "at update"), rows)


def _curves(records: Sequence[Records]) -> str:
    def figure(
        title: str, note: str, parts: dict[str, Callable[[Records], Points]], **axes: bool
    ) -> str:
        curves = [
            Curve(points_of(run), colour, style)
            for run, colour in zip(records, itertools.cycle(COLOURS))
            for style, points_of in parts.items()
        ]
        if not any(curve.points for curve in curves):
            return ""
        caption = f"<figcaption>{escape(title)} <small>{note}</small></figcaption>"
        return f"<figure>{caption}{draw(curves, title, **axes)}</figure>\n"

    def of(key: str) -> Callable[[Records], Points]:
        return lambda run: run.series(key)

    suite_keys = dict.fromkeys(key for run in records for key in run.suite_keys())
    figures = [
        figure(
            "Loss",
            "smoothed in training; dots are validation",
            {"line": of("loss"), "dots": of("valid_loss")},
        ),
        figure("BLEU", "validation, greedy", {"dots": of("bleu")}),
        figure("Learning rate", "", {"line": of("learning_rate")}, from_zero=True),
        figure("Gradient norm", "before clipping", {"line": of("grad_norm")}, from_zero=True),
        figure(
            "Loss scale",
            "× follows a skipped update",
            {"line": of("loss_scale"), "crosses": Records.skips},
            is_logarithmic=True,
        ),
        figure("Speed", "target tokens a second", {"line": Records.speeds}, from_zero=True),
        *(figure(key, "", {"dots": of(key)}) for key in suite_keys),
    ]
    return f'<div class="curves">\n{"".join(figures)}</div>' if any(figures) else ""


def _samples(run: Records) -> str:
    html = ""
    for group in run.samples:
        rows = (
            (one["source"], one["translation"], "\n".join(one["references"]))
            for one in group["samples"]
        )
        origin = escape(f"From {group['origin']}, at update {group['update']}")
        table = _table(("source", "translation", "reference"), (map(escape, row) for row in rows))
        html += f'<p class="note">{origin}</p>{table}'
    return html


def _differences(records: Sequence[Records]) -> str:
    settings: list[dict[str, Any]] = [{} for _ in records]
    for own, run in zip(settings, records):
        with contextlib.suppress(UserError, AttributeError):
            own.update(flatten(parse_yaml(run.config, run.title)))
    keys = dict.fromkeys(key for own in settings for key in own)
    rows = [[key, *(str(own.get(key, "")) for own in settings)] for key in keys]
    differing = [map(escape, row) for row in rows if len(set(row[1:])) > 1]
    return _table(["key", *(escape(run.title) for run in records)], differing) if differing else ""


def _for_each(records: Sequence[Records], content: Callable[[Records], str]) -> str:
    if len(records) == 1:
        return content(records[0])
    return "".join(
        f"<details><summary>{escape(run.title)}</summary>{html}</details>\n"
        for run in records
        if (html := content(run))
    )


def _preformatted(text: str) -> str:
    return text and f"<pre>{escape(text)}</pre>"


def _table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Its cells are HTML already."""
    head = "".join(f"<th>{name}</th>" for name in columns)
    body = "".join(
        "<tr>" + "".join(f'<td dir="auto">{cell}</td>' for cell in row) + "</tr>\n" for row in rows
    )
    return f'<div class="table"><table><tr>{head}</tr>\n{body}</table></div>'


def _number(value: Any, form: str) -> str:
    return format(value, form) if isinstance(value, (int, float)) else ""
