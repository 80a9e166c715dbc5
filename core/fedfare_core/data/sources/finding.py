from dataclasses import dataclass, replace
from pathlib import Path

from fedfare_core.data.cache import stamp
from fedfare_core.data.locator import Locator
from fedfare_core.data.samples import Names, Source
from fedfare_core.data.sources.digits import read_digits
from fedfare_core.data.sources.idx import idx_files, read_idx
from fedfare_core.spec.data import Data


@dataclass(frozen=True)
class Sources:
    folder: Path | None
    ids: Path | None

    def stamp(self) -> str:
        return stamp(
            (idx_files(self.folder) if self.folder else []) + ([self.ids] if self.ids else [])
        )

    def read(self, scratch: Path) -> Source:
        source = read_idx(self.folder, scratch) if self.folder else read_digits()
        if self.ids:
            return replace(
                source, main=replace(source.main, clients=Names.of(self.ids.read_text().split()))
            )
        return source


def find_sources(data: Data, locator: Locator) -> Sources:
    ids = locator.locate(data.client, "data.client") if data.client else None
    if data.source == "digits":
        return Sources(None, ids)
    return Sources(
        locator.find_named(data.source) or locator.locate(data.source, "data.source"), ids
    )
