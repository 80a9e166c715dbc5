"""Pure functions from what the cluster and the store show to what the ledger records."""
