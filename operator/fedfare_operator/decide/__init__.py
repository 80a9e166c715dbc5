"""Pure decisions: from a job, its pods, its aggregator's word and the time, to its next status."""
