"""Statements from a run folder or a cluster, and the billing controller's entry point."""
