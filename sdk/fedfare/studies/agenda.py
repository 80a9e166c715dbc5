"""Which of a study's runs are left, and in what order they start."""

from collections.abc import Container, Iterator, Sequence

from fedfare.studies.folder import Outcome, StudyFolder
from fedfare.studies.orders import Order
from fedfare.studies.plan import Cell
from fedfare.studies.tuning import Tuning


class Agenda:
    """Only the `wanted` variants run. A failure that may pass is tried again at the next start."""

    def __init__(self, cells: Sequence[Cell], wanted: Container[str], folder: StudyFolder) -> None:
        self._folder = folder
        self.ended: dict[str, Outcome] = {}
        self.tunings = [Tuning(cell, folder, self.ended) for cell in cells]
        self._wanted = [tuning for tuning in self.tunings if tuning.cell.name in wanted]
        self._settled: set[str] = set()
        for tuning in self.tunings:
            self._recall(tuning.places, is_retried=tuning.cell.name in wanted)
            tuning.notice_an_early_end()
            self._settle(tuning)

    @property
    def places(self) -> list[str]:
        """Of every trial and run, but for those of a variant whose search found nothing."""
        found = []
        for tuning in self._wanted:
            found += tuning.places
            if tuning.cell.name in self._settled or not tuning.is_over:
                found += tuning.cell.run_places.values()
        return found

    def end(self, place: str, outcome: Outcome) -> None:
        self.ended[place] = outcome
        for tuning in self._wanted:
            self._settle(tuning)

    def next(self, running: Container[str]) -> Order | None:
        """None while all that is left is running, or waits for a search."""
        return next(self._orders(running), None)

    def _orders(self, running: Container[str]) -> Iterator[Order]:
        for tuning in self._wanted:
            cell = tuning.cell
            if cell.name not in self._settled:
                for number, settings in tuning.open_trials():
                    if (place := cell.trial_place(number)) not in running:
                        job = cell.trial_job(settings, number)
                        yield Order(place=place, title=f"{cell.name}, trial {number}", job=job)
                self._settle(tuning)
        # Turn by turn, so that a study that stops half way is paired.
        settled = [tuning for tuning in self._wanted if tuning.cell.name in self._settled]
        for turn in max((tuning.cell.turns for tuning in settled), key=len, default=[]):
            for tuning in settled:
                cell, own = tuning.cell, tuning.cell.run_places.get(turn)
                if own and own not in self.ended and own not in running:
                    title = f"{cell.name}, {turn.name.replace('-', ' ')}"
                    yield Order(
                        place=own, title=title, job=cell.run_job(tuning.chosen() or {}, turn)
                    )

    def _settle(self, tuning: Tuning) -> None:
        if tuning.cell.name not in self._settled and tuning.chosen() is not None:
            self._settled.add(tuning.cell.name)
            self._recall(list(tuning.cell.run_places.values()))

    def _recall(self, places: list[str], *, is_retried: bool = True) -> None:
        for place in places:
            outcome = self._folder.outcome(place)
            if outcome and (outcome.is_final or (outcome.state == "Failed" and not is_retried)):
                self.ended[place] = outcome
