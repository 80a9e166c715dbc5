"""The sections that shape a job's pods on a cluster.

The list is short on purpose. A service account, a Secret, a volume or a priority class would let
the author of an FLJob do, through the operator, what they may not do themselves.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from fedfare_core.spec.base import Section

QUANTITY = r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][-+]?[0-9]{1,2})?$"


def _checked_quantity(value: Any) -> Any:
    if not isinstance(value, int | float | str) or not re.fullmatch(QUANTITY, str(value)):
        raise ValueError(f"it should be a quantity such as 2, 500m or 4Gi, not {value!r}")
    return value


Quantity = Annotated[
    int | float | str,
    BeforeValidator(_checked_quantity),
    WithJsonSchema(
        {"anyOf": [{"type": "number", "minimum": 0}, {"type": "string", "pattern": QUANTITY}]}
    ),
]


class Code(Section):
    """Where a cluster finds the files that `model.factory` and `algorithm.factory` name."""

    config_map: str = Field(
        max_length=253,
        pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$",
        description="A ConfigMap in the job's namespace. It is copied when the job starts.",
    )


class Resources(Section):
    """As on a container. A worker runs as many shards at once as it has whole cores."""

    requests: dict[str, Quantity] | None = Field(
        None, max_length=16, description="What the pod is sure of: cpu and memory (the chart's)."
    )
    limits: dict[str, Quantity] | None = Field(
        None, max_length=16, description="The most it may use: cpu, memory, nvidia.com/gpu."
    )


class Toleration(Section):
    """A taint that the pod tolerates."""

    key: str = Field(min_length=1, max_length=317, description="The taint's key.")
    operator: Literal["Equal", "Exists"] = Field(
        "Equal", description="Whether the value must be equal, or may be anything."
    )
    value: str | None = Field(None, max_length=63, description="The taint's value.")
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = Field(
        None, description="The taint's effect (any)."
    )


class Pod(Section):
    """Settings of the aggregator's pod."""

    image: str | None = Field(
        None,
        min_length=1,
        max_length=1024,
        description="The image (the chart's; with algorithm.factory, the workers').",
    )
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = Field(
        None, description="When the image is pulled (the chart's)."
    )
    resources: Resources = Field(default_factory=Resources)
    node_selector: dict[str, str] | None = Field(
        None, max_length=16, description="Labels that the pod's node must have."
    )
    tolerations: list[Toleration] | None = Field(
        None, max_length=16, description="Taints that the pod tolerates, such as a GPU node's."
    )


class Workers(Pod):
    """Settings of the workers' pods."""

    replicas: int = Field(
        1, ge=0, le=1000, description="Worker pods. `kubectl scale` changes it while the job runs."
    )
