"""An aggregator pod: `python -m fedfare_aggregator.service`."""
