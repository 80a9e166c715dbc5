"""The ledger: usage in one SQLite file. Recording the same observation twice changes nothing."""

from fedfare_billing.ledger.ledger import Ledger

__all__ = ["Ledger"]
