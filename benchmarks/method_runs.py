"""One fit of one method and its test, as methods.py and spinal_cord.py share them."""

import argparse
import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from protocol import Result, compute_cached

import ttafit
from ttafit.models.model import Model

METHOD_TITLES = {"opttta": "OptTTA", "sagtta": "SaGTTA", "osatta": "OSATTA", "search": "default"}
LABEL_FREE_METHODS = ("opttta", "sagtta")


def add_run_arguments(parser: argparse.ArgumentParser, view_count: int | None) -> None:
    parser.add_argument("--device", default="cpu", help="where the published methods run, such as cuda")
    parser.add_argument("--bfloat16", action="store_true", help="explore with a bfloat16 copy of the network")
    parser.add_argument("--views", type=int, default=view_count, help="the views of a published method that are tested")
    parser.add_argument("--exploit", type=int, default=100, help="the exploitation steps per test case")
    parser.add_argument("--saved-only", action="store_true", help="report only the results that --keep holds")


@dataclass(frozen=True)
class Experiment:
    """The first three of `images` and `labels` are for fitting, and the others for testing."""

    name: str
    load_model: Callable[..., Model]
    images: Sequence[Any]
    labels: Sequence[Any]
    arguments: argparse.Namespace

    def measure_baseline(self) -> Result | None:
        return self._load_or_compute("baseline", lambda: self._test_policy(self.load_model(), None))

    def measure_method(
        self, method: str, budget: int | None, *, case_count: int = 1, exploit: bool = False
    ) -> Result | None:
        """Return the test Dice, the cost and the policy. A `budget` of None is the method's default schedule."""
        name, arguments = f"{method} {budget or 'full'} {case_count}", self.arguments
        is_published = method != "search"

        def load_model() -> Model:
            return self.load_model(device=arguments.device if is_published else "cpu")

        def test_fit() -> Result:
            fit = self._load_or_compute(f"{name} fit", lambda: self._fit(load_model(), method, budget, case_count))
            assert fit
            options = {"views": arguments.views, "exploit": arguments.exploit * exploit} if is_published else {}
            policy = ttafit.Policy.model_validate(fit["policy"])
            return fit | self._test_policy(load_model(), policy, any_model=arguments.bfloat16, **options)

        return self._load_or_compute(f"{name} {'exploited' if exploit else 'tested'}", test_fit)

    def _load_or_compute(self, name: str, compute: Callable[[], Result]) -> Result | None:
        directory, name = self.arguments.keep, f"{self.name} {name}"
        if self.arguments.saved_only and not Path(directory, f"{name}.json").exists():
            return None
        return compute_cached(directory, name, compute)

    def _fit(self, model: Model, method: str, budget: int | None, case_count: int) -> Result:
        if self.arguments.bfloat16 and method != "search":
            keys = {key: value for key, value in model.user_keys.items() if key not in ("model", "weights")}
            model = ttafit.load_model(copy.deepcopy(model.backend.module).bfloat16(), **keys)
        start_time = time.monotonic()
        policy = ttafit.fit(
            model,
            self.images[:case_count],
            None if method in LABEL_FREE_METHODS else self.labels[:case_count],
            unlabelled=self.images[3:] if method == "search" else None,
            method=method,
            budget=budget,
            complete=True,
        )
        assert policy.fit
        policy = policy if method == "search" else policy.replace(views=policy.views[: self.arguments.views])
        return {
            "evaluations": policy.fit.evaluations,
            "fit_seconds": time.monotonic() - start_time,
            "policy": policy.model_dump(mode="json"),
        }

    def _test_policy(self, model: Model, policy: ttafit.Policy | None, **options: Any) -> Result:
        masks = ttafit.predict(model, self.images[3:], policy, **options)
        evaluation = ttafit.evaluate(masks, self.labels[3:], model=model)
        assert not evaluation.failures and len(evaluation.cases) == len(masks)
        return {"dice": evaluation.mean["dice"], "cases": [case.scores["dice"] for case in evaluation.cases]}
