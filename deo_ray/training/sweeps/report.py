"""A sweep's results as a CSV and as one HTML file that needs nothing else."""

import csv
import io
import shlex
import statistics
from collections import defaultdict
from html import escape
from typing import Any

from deo_ray import storage
from deo_ray.imagery.pictures import class_colours
from deo_ray.training.sweeps.definition import Sweep
from deo_ray.training.sweeps.trials import Row, Trial, chance_of_no_difference, ranked

REAL = 0.05
STYLE = """body{font:15px/1.45 system-ui,sans-serif;max-width:1000px;margin:30px auto;padding:0 16px}
table{border-collapse:collapse}td,th{padding:4px 14px 4px 0;text-align:left;border-bottom:1px solid #ddd}
pre{background:#f4f4f4;padding:12px;white-space:pre-wrap;overflow-wrap:anywhere}svg text{font-size:12px}"""


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _csv(sweep: Sweep, rows: list[Row], metric: str) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["row", *sweep.swept_keys, "seed", "status", "step", metric, "error", "folder"])
    for trial in (trial for row in rows for trial in row.trials):
        last = trial.curve[-1] if trial.curve else {}
        cells = [
            trial.row,
            *map(trial.own.get, sweep.swept_keys),
            trial.seed,
            trial.status,
            last.get("step"),
            last.get(metric),
            trial.error,
            trial.folder,
        ]
        writer.writerow(map(_cell, cells))
    return text.getvalue().encode("utf-8-sig")


def _chart(rows: list[Row], key: str, levels: dict[str, float]) -> str:
    """Each row's mean over its seeds, by step; the baselines are dashed."""
    lines = []
    for row in rows:
        by_step = defaultdict(list)
        for point in (point for trial in row.trials for point in trial.curve if key in point):
            by_step[point["step"]].append(point[key])
        lines.append(sorted((step, statistics.fmean(values)) for step, values in by_step.items()))
    if not (values := [value for line in lines for _, value in line]):
        return ""
    low, high, last = (
        min(*values, *levels.values(), values[0]),
        max(*values, *levels.values(), values[0]),
        max(s for line in lines for s, _ in line),
    )

    def y(value: float) -> float:
        return round(250 - 220 * (value - low) / (high - low or 1), 1)

    parts = [
        f'<text x="50" y="14" font-weight="bold">{escape(key)}</text><path d="M50 22V258H470" fill="none" '
        'stroke="#888"/>'
    ]
    parts += [f'<text x="45" y="{y(v) + 4}" text-anchor="end">{v:.3g}</text>' for v in (low, (low + high) / 2, high)]
    parts.append(f'<text x="50" y="274">0</text><text x="470" y="274" text-anchor="end">step {last:g}</text>')
    for name, level in levels.items():
        parts.append(
            f'<path d="M50 {y(level)}H470" stroke="#888" stroke-dasharray="4"/><text x="54" y="{y(level) + 13}" '
            f'fill="#666">{escape(name)}</text>'
        )
    for line, colour in zip(lines, _colours(rows), strict=True):
        points = " ".join(f"{50 + 420 * step / last:.1f},{y(value)}" for step, value in line)
        parts.append(
            f'<polyline points="{points} {points.rpartition(" ")[2]}" fill="none" stroke="{colour}" '
            'stroke-width="2.5" stroke-linecap="round"/>'
        )
    return f'<svg width="485" height="280" role="img">{"".join(parts)}</svg>'


def _colours(rows: list[Row]) -> list[str]:
    return [f"#{bytes(colour).hex()}" for colour in class_colours([str(n) for n in range(len(rows))])]


def command(sweep: Sweep, trial: Trial) -> str:
    settings = {k: v for k, v in sweep.trial_settings(trial.own, trial.seed).items() if not k.startswith("run.")}
    return shlex.join(
        [
            "deo-ray",
            sweep.job,
            *(f"{key}={'null' if value is None else value}" for key, value in settings.items()),
            "run.name=best",
        ]
    )


def table(rows: list[Row]) -> list[list[str]]:
    """Setting, mean and spread, seeds, and what can be said of the gap to the best."""
    chances, lines = chance_of_no_difference(rows), []
    for row in rows:
        score = (
            "-"
            if row.mean is None
            else f"{100 * row.mean:.1f}" + ("" if row.spread is None else f" ± {100 * row.spread:.1f}")
        )
        others = [trial.status for trial in row.trials if trial.status != "done"]
        seeds = ", ".join(
            [f"{len(row.scores)} done", *(f"{others.count(status)} {status}" for status in dict.fromkeys(others))]
        )
        chance = chances.get(row.name)
        verdict = (
            "cannot tell" if chance is None else f"{'worse' if chance < REAL else 'within noise'} (p = {chance:.2g})"
        )
        lines.append([row.name, score, seeds, "-" if row.mean is None else "best" if row is rows[0] else verdict])
    return lines


def unfinished(sweep: Sweep, trials: list[Trial]) -> str:
    planned = sweep.trial_count if sweep.search == "optuna" else len(sweep.points()) * sweep.seeds
    left = planned - sum(trial.status != "running" for trial in trials)
    reason = "A cap was reached, or the sweep was interrupted" + ", or its space is used up" * (
        sweep.search == "optuna"
    )
    return f"{left} of {planned} trials have not been run to their end. {reason}." if left > 0 else ""


def write_report(sweep: Sweep, trials: list[Trial], metric: str, baselines: dict[str, float]) -> str:
    rows = ranked(trials, metric)
    body = "".join(
        f'<tr><td style="color:{colour}">■' + "".join(f"<td>{escape(cell)}" for cell in line)
        for line, colour in zip(table(rows), _colours(rows), strict=True)
    ) + "".join(
        f"<tr><td><td><i>{escape(name)}</i><td>{100 * score:.1f}<td>baseline<td>" for name, score in baselines.items()
    )
    failures = "".join(
        f"<li>{escape(t.row)}, seed {t.seed}: {escape(t.error or '')}" for t in trials if t.status == "failed"
    )
    finished = [trial for trial in rows[0].trials if trial.status == "done"] if rows else []
    best = max(finished, key=lambda trial: trial.curve[-1][metric], default=None)
    failed = f"<h2>Failed trials</h2><ul>{failures}</ul>" if failures else ""
    again = ""
    if best:
        again = f"<h2>The best trial</h2><p>Its model is {escape(best.folder)}/model. To run it again:</p>"
        again += f"<pre>{escape(command(sweep, best))}</pre>"
    page = f"""<!doctype html><html lang="en"><meta charset="utf-8">
<title>{escape(sweep.name)}</title><link rel="icon" href="data:,">
<style>{STYLE}</style><h1>Sweep: {escape(sweep.name)}</h1><p>{escape(sweep.about)}</p>
<p><b>{unfinished(sweep, trials)}</b></p>
<table><tr><th><th>Setting<th>{escape(metric)}, %<th>Seeds<th>Against the best{body}</table>
<p>Mean ± standard deviation over seeds, on held-out samples. p is from Tukey's test over seeds; it does not
count the luck of which samples were held out.</p>
<h2>Curves</h2>{_chart(rows, metric, baselines)}{_chart(rows, "loss", {})}
<p>Losses with different weights cannot be compared, and rank nothing.</p>
{failed}{again}</html>"""
    storage.write_bytes(f"{sweep.folder}/results.csv", _csv(sweep, rows, metric))
    storage.write_bytes(f"{sweep.folder}/report.html", page.encode())
    return f"{sweep.folder}/report.html"
