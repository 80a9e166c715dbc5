"""The baseline: ordinary training, as one client that holds every row. A round is an epoch."""

from dataclasses import replace

from fedfare_core.algorithms.base import Algorithm, Server, Training


class Centralized(Algorithm):
    def round(self, server: Server) -> None:
        server.model += server.exchange().combined

    def training(self, step: str) -> Training:
        return replace(super().training(step), keep_optimizer=True)
