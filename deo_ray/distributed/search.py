"""Which trials Tune is to run, and in what order."""

from typing import Any

from ray import tune
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.repeater import TRIAL_INDEX

from deo_ray.distributed.trial import Plan
from deo_ray.training.sweeps.definition import label

PROPOSALS = 100  # in a row that are not new, before a space counts as used up


class DistinctOptuna(OptunaSearch):
    """Optuna proposes a choice or a whole number again and again, and two trials cannot share a folder."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.proposed: set[str] = set()
        self.names: dict[str, str] = {}  # Optuna's for each of Tune's trials

    def suggest(self, trial_id: str) -> Any:
        for name in (f"{trial_id}/{attempt}" for attempt in range(PROPOSALS)):
            if (row := label(config := super().suggest(name))) not in self.proposed:
                self.proposed.add(row)
                self.names[trial_id] = name
                return config
            super().on_trial_complete(name, error=True)
        return Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        super().on_trial_complete(self.names[trial_id], result, error)


def _optuna(plan: Plan) -> Searcher:
    ranges = {"log": tune.loguniform, "uniform": tune.uniform, "int": lambda low, high: tune.randint(low, high + 1)}
    space = {
        key: tune.choice(values) if kind == "choice" else ranges[kind](*values)
        for key, (kind, values) in plan.sweep.space.items()
    }
    earlier = [trial for trial in plan.earlier.values() if plan.row_of(trial)]
    for trial in (trial for trial in earlier if trial.is_over):
        plan.trial_for(trial.own | {TRIAL_INDEX: trial.seed})  # refuses other settings
    known = list({trial.row: trial.own for trial in earlier}.values())
    searcher = DistinctOptuna(space, plan.metric, "max", points_to_evaluate=known or None, seed=len(known))
    return Repeater(searcher, plan.sweep.seeds)


def plan_search(plan: Plan, at_once: int) -> tuple[dict[str, Any], Any, int]:
    """Tune's space, searcher and number of trials. The searcher holds the limit: Tune ignores its own for a grid."""
    sweep = plan.sweep
    if sweep.search == "optuna":
        return {}, ConcurrencyLimiter(_optuna(plan), at_once), sweep.trial_count
    # Seed by seed, so that a sweep that is cut short has tried every row. The row's settings show in TensorBoard.
    configs = [{"row": row, "seed": seed, **own} for seed in range(sweep.seeds) for row, own in sweep.points().items()]
    waiting = [config for config in configs if not plan.trial_for({"trial": config})[1].is_over]
    configs = [config for config in configs if config not in waiting] * bool(sweep.asha and waiting) + waiting
    return {"trial": tune.grid_search(configs)}, BasicVariantGenerator(max_concurrent=at_once), int(bool(configs))
