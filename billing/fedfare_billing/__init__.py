"""Prices, meters, the ledger and the forecast."""
