"""The FLJob. These models also generate the CRD, the JSON Schema and the field reference."""

from fedfare_core.spec.defaults import with_defaults, with_sections
from fedfare_core.spec.job import FLJob, Spec
from fedfare_core.spec.manifest import job_mapping, job_yaml, load_job, parse_job

__all__ = [
    "FLJob",
    "Spec",
    "job_mapping",
    "job_yaml",
    "load_job",
    "parse_job",
    "with_defaults",
    "with_sections",
]
