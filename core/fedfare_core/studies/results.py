"""What a study's runner hands over: every variant, with each of its runs and trials."""

import math
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field, JsonValue

from fedfare_core.documents import Record
from fedfare_core.outputs import Result, RoundRecord
from fedfare_core.spec import FLJob
from fedfare_core.studies.curves import Point, curve_of

Settings = dict[str, JsonValue]
"""Values by dotted field, such as `{"local.epochs": 5}`."""


class Run(Record):
    """One training of a variant. Runs with the same `repeat` and `fold` are paired.

    Only a `Complete` run has a score. `message` says why another has none.
    """

    repeat: int = 1
    fold: int | None = None
    seed: int = 0
    state: Literal["Complete", "Failed", "Unfinished"]
    message: str = ""
    place: str = ""
    """Its folder, relative to the study's."""
    result: Result | None = None
    curve: list[Point] = Field(default_factory=list)

    @classmethod
    def of(
        cls, result: Result, records: Iterable[RoundRecord], target: float | None, place: str = ""
    ) -> Self:
        """From a run's `result.json` and `rounds.jsonl`. `target` is the study's."""
        return cls(
            state="Unfinished" if result.state == "Suspended" else result.state,
            message=result.message,
            place=place,
            result=result.model_copy(update={"class_accuracy": None, "client_accuracy": None}),
            curve=curve_of(records, target),
        )

    def score(self, which: Literal["final", "best"]) -> float | None:
        """Accuracy, or for a regression the RMSE: of the saved model, or of the best evaluation."""
        if self.state != "Complete" or self.result is None:
            return None
        if self.result.accuracy is not None:
            return self.result.accuracy if which == "final" else self.result.best_accuracy
        if which == "best" and self.curve:
            return min(point.score for point in self.curve)
        rmse = self.result.rmse
        return rmse if rmse is not None and math.isfinite(rmse) else None

    def reached(self, target: float) -> Point | None:
        """The first evaluation at the target accuracy, if the run completed and had one."""
        if self.state != "Complete":
            return None
        return next((point for point in self.curve if point.score >= target), None)


class Trial(Record):
    """One setting that a search tried.

    `score` is the study's `goal`, on validation rows. `message` says why a trial has none.
    """

    settings: Settings
    score: float | None = None
    chosen: bool = False
    message: str = ""


class Variant(Record):
    """One method of the comparison. Each cell of a grid is a variant of its own."""

    name: str
    job: FLJob
    """Ready to apply: with the settings that the search chose, and without the study's folds."""
    grid: Settings = Field(default_factory=dict)
    """The values of its cell, if it comes from a grid."""
    family: str = ""
    """The named variant that the grid multiplied, if there are several."""
    trials: list[Trial] = Field(default_factory=list)
    runs: list[Run] = Field(default_factory=list)
    """Every planned run, also those that failed or never started."""


class StudyResults(Record):
    """A whole study, finished or not. `folds` is None for repeated seeds on one split."""

    name: str
    description: str = ""
    folds: int | None = Field(None, ge=2)
    score: Literal["final", "best"] = "final"
    rope: float | None = Field(None, ge=0)
    """The largest difference that does not matter: 0.01 of accuracy, or 1% of the lowest RMSE."""
    target: float | None = Field(None, gt=0, le=1)
    """The accuracy for which the cheapest variant is named."""
    goal: Literal["accuracy", "rounds", "cost"] = "accuracy"
    """What a search seeks: the best score, or the fewest rounds or dollars to the target."""
    variants: list[Variant]
    notes: list[str] = Field(default_factory=list)
    """Sentences for the reader, such as that the budget ran out."""
