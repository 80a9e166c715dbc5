"""A forecast in a few figures, as a job's status shows it."""

from typing import Annotated

from pydantic import Field

from fedfare_core.documents import Record

_Dollars = Annotated[str, Field(max_length=100, pattern=r"^[0-9]+(\.[0-9]+)?$")]


class ForecastSummary(Record):
    """What the job would cost on a real fleet, in USD. It is never part of the job's bill."""

    federated: _Dollars = Field(description="Training and deployment together.")
    training: _Dollars = Field(description="Federated training.")
    deployment: _Dollars = Field(description="Rolling the model out to every device.")
    centralized: _Dollars = Field(description="The centralized alternative.")
    break_even_model_bytes: int | None = Field(
        None, ge=0, lt=2**53, description="The model size at which the two cost the same."
    )
    prices: str = Field(max_length=200, description="The price book, and whether it is fitted.")
    measured: list[Annotated[str, Field(max_length=63)]] = Field(
        default_factory=list, max_length=20, description="The inputs that the run measured."
    )
