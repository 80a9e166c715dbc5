"""Keeps a bounded number of a study's runs going, within its budget, until none is left."""

from decimal import Decimal
from typing import Literal

from fedfare.studies.agenda import Agenda
from fedfare.studies.allowance import allowance
from fedfare.studies.folder import Outcome, StudyFolder
from fedfare.studies.orders import News, Order, Runner
from fedfare_billing.money import total
from fedfare_core.spec import with_sections
from fedfare_core.spec.budget import Budget

Ending = Literal["Complete", "Interrupted", "BudgetReached"]


class Watcher:
    """Told how a study goes. Setting `stop` pauses its runs, each after its round."""

    stop = False

    def say(self, text: str) -> None:
        """A sentence about what the study does now."""

    def moved(self, conductor: "Conductor") -> None:
        """Called a few times a second."""

    def run_ended(self, conductor: "Conductor", order: Order, outcome: Outcome) -> None:
        """The run has completed or failed."""


class Conductor:
    def __init__(
        self, agenda: Agenda, folder: StudyFolder, runner: Runner, most: int, budget: Budget | None
    ) -> None:
        self.agenda, self.folder, self._runner, self._most = agenda, folder, runner, most
        self.budget = Decimal(str(budget.max_usd)) if budget else None
        self.running: dict[str, Order] = {}
        self.shares_done: dict[str, float] = {}
        self._limits: dict[str, Decimal] = {}
        self._bills = folder.bills
        self._told = {""}

    @property
    def spent(self) -> Decimal:
        return total(self._bills.values())

    def conduct(self, watcher: Watcher) -> Ending:
        is_pausing = False
        while True:
            if watcher.stop and not is_pausing:
                is_pausing = True
                self._runner.pause()
            elif not is_pausing:
                self._fill()
            watcher.moved(self)
            if not self.running:
                break
            while not self._hear(self._runner.news(), watcher) and watcher.stop == is_pausing:
                watcher.moved(self)
        if all(place in self.agenda.ended for place in self.agenda.places):
            return "Complete"
        return "Interrupted" if is_pausing else "BudgetReached"

    def _fill(self) -> None:
        while len(self.running) < self._most and (order := self.agenda.next(self.running)):
            if (share := self._share()) == 0:
                return
            self._runner.make_room(order.place)
            self.running[order.place] = order
            self._runner.start(order if share is None else self._limited(order, share))

    def _share(self) -> Decimal | None:
        """What the next run may add to its bill. None without a budget."""
        if self.budget is None:
            return None
        left = sum(place not in self.agenda.ended for place in self.agenda.places)
        starting = min(self._most, left) - len(self.running)
        return allowance(self.budget, self._bills, self._limits, starting)

    def _limited(self, order: Order, share: Decimal) -> Order:
        limit, own = self._bills.get(order.place, Decimal(0)) + share, order.job.spec.budget
        self._limits[order.place] = limit = min(limit, Decimal(str(own.max_usd))) if own else limit
        job = with_sections(order.job, budget=Budget.model_validate({"maxUSD": float(limit)}))
        return order.model_copy(update={"job": job})

    def _hear(self, news: list[News], watcher: Watcher) -> bool:
        """Whether a run has made room for another."""
        for item in news:
            self._bills[item.place], self.shares_done[item.place] = item.bill, item.share_done
            if item.trouble not in self._told:
                self._told.add(item.trouble)
                watcher.say(item.trouble)
            if item.outcome:
                self._ended(self.running.pop(item.place), item.outcome, watcher)
        return any(item.outcome for item in news)

    def _ended(self, order: Order, outcome: Outcome, watcher: Watcher) -> None:
        self._limits.pop(order.place, None)
        del self.shares_done[order.place]
        # A run that has used its share waits for another. Its job's own budget is the end of it.
        if outcome.reason == "BudgetReached":
            own = order.job.spec.budget
            if own and outcome.bill >= Decimal(str(own.max_usd)):
                outcome = outcome.model_copy(update={"state": "Failed"})
            else:
                outcome = outcome.model_copy(update={"message": "The study's budget ran out."})
        self.folder.record(order.place, outcome)
        if outcome.state != "Suspended":
            self.agenda.end(order.place, outcome)
            watcher.run_ended(self, order, outcome)
