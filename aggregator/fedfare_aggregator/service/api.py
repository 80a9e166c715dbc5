"""The aggregator's HTTP routes. They only read."""

from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from fedfare_aggregator.service.metrics import RunCollector
from fedfare_aggregator.service.monitor import Monitor
from fedfare_core.cluster.status import RunStatus
from fedfare_core.outputs import ROUNDS_FILE, RoundRecord, read_rounds
from fedfare_core.store import MissingKeyError, Store, StoreError


def make_api(monitor: Monitor, store: Store, collector: RunCollector) -> FastAPI:
    # The interactive pages load their scripts from the internet, which a cluster may not reach.
    api = FastAPI(title="Fedfare aggregator", docs_url=None, redoc_url=None)
    registry = CollectorRegistry()
    registry.register(collector)

    @api.get("/healthz")
    async def healthz() -> str:
        """Answers as long as the process does. No restart would mend a wait for something else."""
        return "ok"

    @api.get("/status")
    async def status() -> RunStatus:
        return monitor.status()

    @api.get("/rounds", response_model_exclude_none=True)
    def rounds(
        after: Annotated[int, Query(ge=0)] = 0, limit: Annotated[int, Query(ge=1, le=10_000)] = 1000
    ) -> list[RoundRecord]:
        """The records of the rounds that follow round `after`."""
        records = list(monitor.recent.copy())
        if not records or records[0].round > after + 1:
            first = records[0].round if records else after + limit + 1
            records = _stored(store, after, min(first - 1, after + limit)) + records
        return [record for record in records if record.round > after][:limit]

    @api.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return api


def _stored(store: Store, after: int, last: int) -> list[RoundRecord]:
    try:
        lines = store.get(ROUNDS_FILE).splitlines(keepends=True)
    except MissingKeyError:
        return []
    except StoreError as error:
        raise HTTPException(503, str(error)) from None
    return list(read_rounds(lines[after:last], ROUNDS_FILE))
