"""A worker pod: `python -m fedfare_worker.service`."""
