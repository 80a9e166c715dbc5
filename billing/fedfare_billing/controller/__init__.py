"""The billing controller: it feeds the ledger, keeps each job's status, and serves usage."""
