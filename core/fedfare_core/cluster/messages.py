"""What passes through Redis between an aggregator and its workers."""

from typing import Literal

from pydantic import ConfigDict, Field

from fedfare_core.cluster.diary import Tally
from fedfare_core.documents import Record
from fedfare_core.tasks import Reply, Task


class Order(Record):
    """One attempt at a task. `dataset` is the fingerprint of the prepared data."""

    attempt: str
    dataset: str
    task: Task


class Failure(Record):
    """Why an attempt has no reply: the store is down, a key is missing, or the worker broke."""

    kind: Literal["outage", "missing", "fault"]
    message: str


class Answer(Record):
    """`traffic` is the worker's use of the store since its last answer."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    attempt: str
    outcome: Failure | Reply = Field(union_mode="left_to_right")
    traffic: dict[Tally, int] = Field(default_factory=dict)
