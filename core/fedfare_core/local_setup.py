"""What a local run tells each of its worker processes, once."""

from pathlib import Path

from fedfare_core.documents import Record
from fedfare_core.spec import FLJob


class LocalSetup(Record):
    job: FLJob
    dataset: Path
    store: Path
    code_folder: Path
