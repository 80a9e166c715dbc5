"""Refuses the settings of a cohort where a user's own algorithm is asynchronous.

The spec's rules do this for built-in algorithms. A user's is known only once it is loaded.
"""

from pydantic.alias_generators import to_camel

from fedfare_core.errors import InputError
from fedfare_core.spec import FLJob, with_defaults, with_sections
from fedfare_core.spec.devices import RealDevices
from fedfare_core.spec.simulation import ROUND_FIELDS, Simulation


def refuse_cohort_fields(job: FLJob) -> None:
    plain = job
    if simulation := job.spec.simulation:
        plain = with_sections(plain, simulation=Simulation(profile=simulation.profile))
    if job.spec.real_devices:
        plain = with_sections(plain, real_devices=RealDevices(count=job.spec.real_devices.count))
    usual = with_defaults(plain).spec
    fields = {"simulation": ROUND_FIELDS, "real_devices": ("min_reports", "selection_seconds")}
    changed = [
        f"{to_camel(name)}.{to_camel(field)}"
        for name, own in fields.items()
        for field in own
        if (section := getattr(job.spec, name))
        and getattr(section, field) != getattr(getattr(usual, name), field)
    ]
    if job.spec.privacy and job.spec.privacy.secure_aggregation != "none":
        changed.append("privacy.secureAggregation")
    if changed := changed + ["server.aggregate"] * (job.spec.server.aggregate != "mean"):
        raise InputError(f"{changed[0]}: an asynchronous algorithm has no cohort. Remove it.")
