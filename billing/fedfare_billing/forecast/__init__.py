"""What a job would cost on a real fleet, beside centralized training. See docs/forecast.md."""

from fedfare_billing.forecast.answers import forecast, forecast_job
from fedfare_billing.forecast.check import check_forecast
from fedfare_billing.forecast.inputs import Inputs
from fedfare_billing.forecast.result import FleetForecast

__all__ = ["FleetForecast", "Inputs", "check_forecast", "forecast", "forecast_job"]
