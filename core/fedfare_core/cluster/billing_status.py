"""What billing writes to an FLJob's `status.billing`, beside `status.cost`."""

from pydantic import Field

from fedfare_core.documents import Record


class BillingStatus(Record):
    """How `status.cost` came about. Only the billing controller writes it."""

    prices: str = Field(description="The price book, and its date.")
    requests_counted_by: str = Field(
        description="`store` if the object store reports requests, `job` if the job's pods do."
    )
    closed: bool = Field(description="The job has ended, and its final bill is beside its model.")
    gaps: int = Field(description="Spans that could not be metered. `fedfare bill` lists them.")
    over_budget: str | None = Field(
        None, description="By how much the cost has passed `budget.maxUSD`, in USD."
    )
