"""The Kubernetes controller that turns FLJobs into pods."""
