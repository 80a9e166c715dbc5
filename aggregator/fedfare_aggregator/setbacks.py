"""The ways in which a round can come to nothing."""

from fedfare_core.errors import FedfareError


class AbandonedError(FedfareError):
    """The round changes nothing. The run goes on."""


class DivergedError(FedfareError):
    """Training has left the numbers behind."""


class StalledError(FedfareError):
    """No further server step can happen."""
