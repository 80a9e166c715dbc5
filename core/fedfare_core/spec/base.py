"""The base class of every section of an FLJob."""

from pydantic import ConfigDict

from fedfare_core.documents import Record


class Section(Record):
    """Refuses unknown fields, infinities, and values of another type such as `rounds: true`.

    A field whose default depends on another field is None here; `defaults.py` fills it in.
    """

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
