"""What only real devices can show: the pace by the clock, and the true cost of checking in."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from fedfare_billing.periods import DAY
from fedfare_core.outputs import RoundRecord
from fedfare_core.quantities import count_text
from fedfare_core.spec import Spec

MEASURED_NOTE = (
    "Real devices took part, so the pace is the run's own by the clock. messageSize is all that "
    "they were sent apart from their tasks, plans included, shared among their check-ins."
)


def control_bytes(records: Sequence[RoundRecord]) -> int:
    return sum(record.devices.control_bytes_down for record in records if record.devices)


def measured_values(spec: Spec, records: Sequence[RoundRecord]) -> dict[str, Any]:
    """Empty for a run that had no real devices."""
    check_ins = sum(record.devices.check_ins for record in records if record.devices)
    seconds = sum(record.seconds for record in records)
    if not (spec.real_devices and check_ins > 0 and 0 < seconds < math.inf):
        return {}
    days = Fraction(seconds) / DAY
    values = {
        "rounds_per_day": records[-1].round / days,
        "message_size": max(round(control_bytes(records) / check_ins), 0),
        "plan_size": 0,
    }
    if devices := spec.real_devices.count or spec.clients.count:
        values["check_ins_per_day"] = check_ins / days / devices
    return values


def unmeasured_notes(spec: Spec) -> list[str]:
    if spec.real_devices is None:
        return []
    seconds = spec.real_devices.check_in_seconds
    return [
        f"An idle real device checks in every {seconds:g} s. For devices that are always on, "
        f"set checkInsPerDay to {count_text(round(DAY / seconds))}. A run measures it."
    ]
