"""What a job would cost on a real fleet, beside centralized training. See docs/forecast.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedfare_billing.forecast.check import check_forecast

if TYPE_CHECKING:
    from fedfare_billing.forecast.answers import forecast, forecast_job
    from fedfare_billing.forecast.inputs import Inputs
    from fedfare_billing.forecast.result import FleetForecast

__all__ = ["FleetForecast", "Inputs", "check_forecast", "forecast", "forecast_job"]

# Loaded on first use, so that `fedfare validate` answers quickly.
_HOMES = {
    "forecast": "answers",
    "forecast_job": "answers",
    "Inputs": "inputs",
    "FleetForecast": "result",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
