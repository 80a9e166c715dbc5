"""A synchronous round: one cohort, and one or more exchanges with it."""

import math
from fractions import Fraction

from fedfare_aggregator import robust
from fedfare_aggregator.books import AbandonedError, Books, DivergedError, Tally
from fedfare_aggregator.federation import Federation
from fedfare_aggregator.fleet.closing import close
from fedfare_aggregator.fleet.selection import check_ins, select
from fedfare_core.algorithms import Received
from fedfare_core.errors import InputError
from fedfare_core.tasks import Score
from fedfare_core.tensors import Tensors


class Cohort:
    def __init__(self, federation: Federation, books: Books, tally: Tally, number: int) -> None:
        self._federation, self._books, self._tally, self._number = federation, books, tally, number
        simulation = federation.fleet.simulation
        self._fewest = max(
            simulation.min_reports or 1, robust.fewest_updates(federation.spec.server)
        )
        wanted = math.ceil(Fraction(str(simulation.over_select or 1)) * federation.cohort)
        self._began = books.clock
        self._selection = select(federation.fleet, wanted, self._fewest, books.clock, number)
        self._clients = self._selection.clients
        self._model_held: Tensors | None = None
        self._bytes_each = 0
        self._exchanges = 0
        books.clock = self._selection.time
        tally.selected = len(self._clients)

    def exchange(self, step: str, model: Tensors, shared: Tensors) -> Received:
        """Those who report in time train. Only they are asked in the next exchange."""
        federation, tally = self._federation, self._tally
        # Clients keep the model from one exchange of a round to the next.
        down = shared.nbytes + (0 if model is self._model_held else federation.info.model_bytes)
        up = round(model.nbytes * federation.algorithm.models_uploaded)
        self._model_held, self._exchanges = model, self._exchanges + 1
        self._run_clock(step, down, up)
        tally.reported = len(self._clients)
        if tally.reported < self._fewest:
            tally.bytes_up += tally.reported * up
            raise AbandonedError(f"{tally.reported:,} reports, of the {self._fewest:,} needed")
        received, up = self._train(step, model, shared)
        tally.bytes_up += tally.reported * up
        self._bytes_each += down + up
        return received

    def _run_clock(self, step: str, down: int, up: int) -> None:
        federation, books, tally = self._federation, self._books, self._tally
        fleet, clients = federation.fleet, self._clients
        rows = federation.partition.sizes(clients) * federation.algorithm.training(step).epochs
        seconds = fleet.devices(clients).task_seconds(rows, down + up)
        drops, _ = fleet.fates(clients, books.clock, seconds, self._number, self._exchanges)
        timeout = fleet.simulation.round_timeout_seconds
        closing = close(clients, seconds, drops, federation.cohort, timeout)
        books.clock += closing.seconds
        tally.check_ins = check_ins(fleet, self._selection, books.clock - self._began)
        tally.dropped += closing.dropped.tolist()
        tally.late += closing.late.tolist()
        tally.uploads += len(closing.reported) + len(closing.late)
        tally.bytes_down += len(clients) * down
        tally.bytes_up += len(closing.late) * up
        lost = len(clients) - len(closing.reported)
        tally.bytes_wasted += lost * (self._bytes_each + down) + len(closing.late) * up
        self._clients = closing.reported

    def _train(self, step: str, model: Tensors, shared: Tensors) -> tuple[Received, int]:
        """The combined uploads, and the size of one."""
        federation, books = self._federation, self._books
        dispatcher, blobs = federation.dispatcher, federation.dispatcher.blobs
        is_robust = federation.spec.server.aggregate != "mean"
        if is_robust:
            _check_memory(len(self._clients), model.nbytes)
        books.turns += 1
        clients = self._clients.tolist()
        shared_key = blobs.put(shared.to_bytes()) if shared else None
        assignments = [federation.assignment(books, client, books.turns) for client in clients]
        tasks = federation.train_tasks(
            step, assignments, dispatcher.publish(model), shared_key, singles=is_robust
        )
        total, singles, spent = Tensors(), list[Tensors](), [shared_key]
        score, weight, upload_bytes = Score(), 0.0, 0
        rejected, states = list[int](), dict[int, str]()
        for task, reply in zip(tasks, dispatcher.in_order(tasks), strict=True):
            if is_robust:
                keys = [task.upload_key(client) for client in reply.parts]
                singles += map(blobs.get, keys)
                spent += keys
            elif reply.weight:
                total += blobs.get(task.output)
                spent.append(task.output)
            score, weight = score + reply.score, weight + reply.weight
            upload_bytes = max(upload_bytes, reply.upload_bytes)
            rejected += reply.rejected
            states |= {client: task.state_key(client) for client in reply.stateful}
        blobs.drop(*spent)

        self._tally.score = score
        self._tally.rejected += len(rejected)
        self._tally.bytes_wasted += len(rejected) * upload_bytes
        if len(rejected) == len(clients):
            raise DivergedError("no client's update was finite")
        accepted = len(clients) - len(rejected)
        if not weight or accepted < self._fewest:
            self._tally.bytes_up += len(clients) * upload_bytes
            blobs.drop(*states.values())
            raise AbandonedError("too few of the clients had rows and a finite update")
        federation.keep_states(books, states)
        federation.count_steps(books, federation.algorithm.training(step), clients)
        combined = robust.combine(federation.spec.server, singles) if is_robust else total / weight
        return Received(combined, accepted), upload_bytes


def _check_memory(clients: int, upload_bytes: int) -> None:
    if clients * upload_bytes > robust.MAX_BYTES:
        raise InputError(
            f"server.aggregate: a robust rule holds every update at once, and {clients:,} of "
            f"{upload_bytes:,} bytes pass the limit of {robust.MAX_BYTES // 2**30} GiB. Use a "
            "smaller cohort or model, or the mean."
        )
