.PHONY: generate kind cluster-test

generate: setup
	$(VENV)/bin/python -m fedfare_operator.generate

kind:
	infra/kind-up

cluster-test: setup
	$(VENV)/bin/pytest -m cluster --durations 5 tests/cluster
