"""What every study of new models does: tune each arm once, then train it with several seeds."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.audit import arms, probes
from zeropoint.audit.plan import Training
from zeropoint.audit.results import Results, Run
from zeropoint.audit.training import RECIPE, Labelled, train
from zeropoint.optim.updater import NotFinite

_PROBED_POSITIONS = 24


class Study(Protocol):
    name: str
    config: dict[str, Any]
    hashes: dict[str, str]  # of the data and the tokenizer
    sample: np.ndarray  # one validation sequence

    @property
    def plan(self) -> Training: ...

    def facts(self) -> dict[str, Any]:
        """What the audit needs to know of the data."""

    def examples(self, seed: int) -> Labelled: ...

    def validate(self, model: ZeroPoint) -> float:
        """A loss."""

    def test(self, model: ZeroPoint) -> dict[str, Any]: ...


def run_study(study: Study, compared: Sequence[arms.Arm], results: Results) -> None:
    """Add the runs that `results` lacks. Only those made after tuning meet the test data."""
    plan = study.plan
    for arm in compared:
        once = functools.partial(results.once, study=study.name, arm=arm.name)
        once(functools.partial(_probe, study, arm), purpose="probe")
        trial = functools.partial(_trial, study, arm)
        tuning = [
            once(
                functools.partial(trial, rate, plan.tuning_seed, is_final=False),
                purpose="tune",
                rate=rate,
                seed=plan.tuning_seed,
            )
            for rate in plan.rates
        ]
        if (best := best_rate(tuning)) is not None:
            for seed in plan.seeds:
                final = functools.partial(trial, best, seed, is_final=True)
                once(final, purpose="final", rate=best, seed=seed)


def best_rate(tuning: Iterable[Run]) -> float | None:
    """The rate with the lowest validation loss, unless every run failed."""
    scores = [(run["validation_loss"], run["rate"]) for run in tuning if "failure" not in run]
    return min(scores)[1] if scores else None


def _probe(study: Study, arm: arms.Arm) -> Run:
    try:
        return probes.of_arm(arm, study.config)
    except NotFinite as error:
        return {"failure": str(error)}


def _trial(study: Study, arm: arms.Arm, rate: float, seed: int, is_final: bool) -> Run:
    plan, model = study.plan, arms.build(arm, study.config, seed)
    run: Run = {
        "config": model.config,
        "recipe": RECIPE,
        "hashes": {**study.hashes, "backbone": arms.backbone_digest(model)},
        "parameters": sum(p.size for p in model.parameters() if p.requires_grad),
        "flops": arms.flops(model, plan.length),
        "state_bytes": arms.state_bytes(model, plan.length),
    }
    try:
        run |= train(model, study.examples(seed), plan.batch_size, plan.steps, rate, seed)
    except NotFinite as error:
        return run | {"failure": str(error)}
    if not math.isfinite(loss := study.validate(model)):
        return run | {"failure": f"The validation loss is {loss}."}
    run["validation_loss"] = loss
    if is_final:
        ids = study.sample[: probes.probe_length(study.config)]
        run |= {"test": study.test(model), "probes": probes.of_model(model, ids, _PROBED_POSITIONS)}
    return run
