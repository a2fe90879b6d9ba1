"""What is known of each trial. These records, not Ray's, are what a rerun and the report read."""

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from deo_ray import storage

FORMAT_VERSION = 1


@dataclass
class Trial:
    row: str
    own: dict[str, Any]  # the settings that set it apart
    seed: int
    folder: str
    identity: str  # a digest of everything that decides its result
    status: str = "running"  # then done, stopped (early, by ASHA) or failed
    curve: list[dict[str, float]] = field(default_factory=list)  # what it reported at each validation
    error: str | None = None
    gpu_hours: float = 0.0
    format_version: int = FORMAT_VERSION

    @property
    def is_over(self) -> bool:
        return self.status in ("done", "stopped")

    def save(self, sweep_folder: str) -> None:
        storage.write_json(f"{sweep_folder}/records/{storage.name(self.folder)}.json", asdict(self))


def read_trials(sweep_folder: str) -> dict[str, Trial]:
    """By their folders' names."""
    urls = [url for url in storage.list_files(f"{sweep_folder}/records") if "/.partial-" not in url]
    return {storage.name(url).removesuffix(".json"): storage.read_record(url, Trial, FORMAT_VERSION) for url in urls}


@dataclass
class Row:
    """One setting over its seeds. Only trials that ran to their end have a score."""

    name: str
    trials: list[Trial]
    scores: list[float]

    @property
    def was_thinned(self) -> bool:
        """Its scores are those of the seeds that ASHA let through, so they flatter it."""
        return any(trial.status == "stopped" for trial in self.trials)

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


def ranked(trials: list[Trial], metric: str) -> list[Row]:
    rows = []
    for name in dict.fromkeys(trial.row for trial in trials):
        own = sorted((trial for trial in trials if trial.row == name), key=lambda trial: trial.seed)
        rows.append(Row(name, own, [trial.curve[-1][metric] for trial in own if trial.status == "done"]))
    return sorted(rows, key=lambda row: (row.mean is None, row.was_thinned, -(row.mean or 0)))


def chance_of_no_difference(rows: list[Row]) -> dict[str, float]:
    """For each row, the p-value of its gap to the best.

    Tukey's test allows for the best having been picked from many.
    """
    from scipy.stats import tukey_hsd

    repeated = [row for row in rows if row.spread is not None and not row.was_thinned]
    if len(repeated) < 2 or repeated[0] is not rows[0] or not any(row.spread for row in repeated) or len(repeated) > 30:
        return {}
    chances = tukey_hsd(*(row.scores for row in repeated)).pvalue[0]
    return {row.name: float(chance) for row, chance in zip(repeated[1:], chances[1:], strict=True)}
