"""Plays one round after another: trains, evaluates, and notices when training has failed."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from fedfare_aggregator.checkpoints import Checkpoint
from fedfare_aggregator.federation import Federation
from fedfare_aggregator.privacy_report import private_record
from fedfare_aggregator.progress import Ending, Evaluation, stop_reason
from fedfare_aggregator.records import divergence_advice, quorum_advice, round_record
from fedfare_aggregator.server import RoundServer
from fedfare_aggregator.setbacks import DivergedError, StalledError
from fedfare_aggregator.tally import Tally
from fedfare_core.data import Dataset
from fedfare_core.outputs import RoundRecord
from fedfare_core.tasks import Score
from fedfare_core.tensors import Tensors

_MOST_ABANDONED_IN_A_ROW = 1000


@dataclass(frozen=True)
class Evaluated:
    model: Tensors
    evaluation: Evaluation
    by_class: dict[int, Score]


class Rounds:
    def __init__(
        self,
        federation: Federation,
        dataset: Dataset,
        start: Checkpoint,
        clock: Callable[[], float],
    ) -> None:
        self.progress = start.progress
        self.server = RoundServer(federation, start.books, start.tensors)
        self.failure: Ending | None = None
        self._spec, self._dispatcher = federation.spec, federation.dispatcher
        self._dataset, self._clock = dataset, clock
        self._first = (start.progress.round, self.server.model)
        # A model that was not evaluated shows that it is bad only in the round after its own.
        self._recent = deque([self._first], maxlen=2)
        self._evaluated: Evaluated | None = None
        self._real = federation.real
        self._private = private = federation.private
        self.affordable = math.inf
        if private and (budget := self._spec.stop.epsilon):
            self.affordable = private.last_round_within(budget, start.progress.round)

    @property
    def ending(self) -> Ending | None:
        return self.failure or stop_reason(self._spec.stop, self.progress, self.affordable)

    def play(self) -> RoundRecord:
        tally, began = Tally(), self._clock()
        self._attempt(lambda: self.server.play(self.progress.round + 1, tally))
        seconds, simulated_seconds = self._clock() - began, self.server.books.clock
        if self._real:
            self._real.end_round(tally)
        if tally.abandoned:
            tally.bytes_wasted = tally.bytes_down + tally.bytes_up
        if self._spec.algorithm.name == "centralized":
            tally, simulated_seconds = Tally(score=tally.score), 0
        if self._private and not self._private.is_repeatable:
            tally.score = Score()
        self.progress = self.progress.after_round(tally)
        if not self.failure:
            self._attempt(lambda: self._check(tally))
        record = round_record(self.progress, tally, self._dataset.info, seconds, simulated_seconds)
        if self._private:
            record = private_record(record, self._private)
        return record.model_copy(update={"note": self.failure.message}) if self.failure else record

    def last_good(self) -> Evaluated:
        """The newest model whose test loss is sound."""
        for number, model in reversed(self._recent):
            if self._evaluated and self._evaluated.evaluation.round == number:
                break
            if self.progress.is_sound((recent := self.evaluate(number, model)).evaluation.loss):
                return recent
        return self._evaluated or self.evaluate(*self._first)

    def _attempt(self, step: Callable[[], None]) -> None:
        number = self._recent[-1][0] + 1
        try:
            step()
        except DivergedError as error:
            advice = divergence_advice(self._spec)
            message = f"Training diverged in round {number:,}: {error}. {advice}"
            self.failure = Ending("Failed", "Diverged", message)
        except StalledError as error:
            self.failure = Ending("Failed", "Stalled", f"Stalled in round {number:,}. {error}")

    def _check(self, tally: Tally) -> None:
        progress = self.progress
        # One odd client can spoil the training loss of a good model, so the test rows decide.
        is_suspect = not progress.is_sound(tally.score.loss / max(tally.score.rows, 1))
        is_scheduled = progress.round % self._spec.evaluate.every == 0
        if is_scheduled or is_suspect or self.ending:
            evaluated = self.evaluate(progress.round, self.server.model)
            if not progress.is_sound(evaluated.evaluation.loss):
                raise DivergedError(f"the test loss was {evaluated.evaluation.loss:.3g}")
            self._evaluated = evaluated
            self.progress = progress.after_evaluation(
                evaluated.evaluation, is_scheduled=is_scheduled
            )
        if progress.abandoned_in_a_row >= _MOST_ABANDONED_IN_A_ROW:
            raise StalledError(
                f"The last {progress.abandoned_in_a_row:,} rounds all changed nothing. "
                f"{tally.abandoned} {quorum_advice(self._spec)}"
            )
        # Devices would take an untrained model for the job's result.
        if self._real and self.ending and progress.abandoned == progress.round:
            raise StalledError(f"No round had enough good updates. {tally.abandoned}")
        self._recent.append((progress.round, self.server.model))

    def evaluate(self, number: int, model: Tensors) -> Evaluated:
        score, by_class = self._dispatcher.evaluate(model, len(self._dataset.test))
        evaluation = Evaluation.of(number, score, bool(self._dataset.info.classes))
        return Evaluated(model, evaluation, by_class)
