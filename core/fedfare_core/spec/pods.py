"""The sections that shape a job's pods on a cluster."""

from pydantic import Field

from fedfare_core.spec.base import Section


class Code(Section):
    """Where a cluster finds the file that `model.factory` names."""

    config_map: str = Field(min_length=1, description="A ConfigMap in the job's namespace.")


class Pod(Section):
    """Settings of the aggregator's pod."""

    image: str | None = Field(None, min_length=1, description="The image (the chart's).")


class Workers(Pod):
    """Settings of the workers' pods."""

    replicas: int = Field(1, ge=0, le=1000, description="Worker pods.")
