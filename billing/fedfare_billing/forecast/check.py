"""Checks a job's `forecast` section before any training. It loads the prices only if it must."""

from pathlib import Path

from fedfare_billing.forecast.inputs import Inputs
from fedfare_billing.forecast.sweeps import check_inputs
from fedfare_core.errors import InputError
from fedfare_core.spec import FLJob, with_defaults
from fedfare_core.spec.forecast import Forecast, updates_a_step


def check_forecast(job: FLJob, folder: Path | None = Path()) -> None:
    """Refuse a section that cannot be priced. A price book's relative path starts at `folder`."""
    section = job.spec.forecast or Forecast()
    try:
        section.check_devices(updates_a_step(with_defaults(job).spec.algorithm))
    except ValueError as error:
        raise InputError(f"spec.forecast: {error}.") from None
    # The default book has a price for all that the other fields can ask for.
    if section.prices or section.servers or section.vary:
        try:
            check_inputs(Inputs.of({}, job, model=1, folder=folder))
        except InputError as error:
            raise InputError(f"spec.forecast: {error}") from None
