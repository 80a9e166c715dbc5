"""Pure functions from the ledger's usage to priced statements, and to their formats."""
