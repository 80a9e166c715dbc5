"""The section that limits what a job may cost."""

from pydantic import Field

from fedfare_core.spec.base import Section


class Budget(Section):
    """A limit on the job's bill."""

    max_usd: float = Field(
        alias="maxUSD",
        gt=0,
        description="The job is suspended when its bill reaches this. Raise it to resume.",
    )
