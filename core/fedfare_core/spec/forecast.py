"""The section that describes a production fleet."""

from fedfare_core.spec.base import Section


class Forecast(Section):
    """The production fleet to price."""
