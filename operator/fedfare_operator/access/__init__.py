"""The users that the operator keeps in the store and in Redis, and the Secrets that hold them."""

from fedfare_core.errors import FedfareError


class UnavailableError(FedfareError):
    """The store or Redis cannot be used now. `reason` says which, in one word."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
