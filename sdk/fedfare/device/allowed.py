"""Which code a device runs: only what its owner has named. A plan can choose among that."""

import re
import shlex
from collections.abc import Iterable
from pathlib import PureWindowsPath

from fedfare.typed_paths import exists, expanded
from fedfare_core.devices.plan import Plan, WithCode
from fedfare_core.errors import InputError
from fedfare_core.spec.training import CODE_REFERENCE
from fedfare_core.user_code import is_file


class AllowedCode:
    def __init__(self, references: Iterable[str]) -> None:
        self._own: dict[str, str] = {}
        for reference in references:
            own = _located(reference)
            if self._own.setdefault(_as_planned(own), own) != own:
                raise InputError(f"--allow names two files as {_as_planned(own)}. Keep one.")

    def applied_to(self, plan: Plan) -> Plan:
        """The plan with the owner's references in place of the server's, which are never loaded."""
        sections = {
            "model": self._swapped(plan.model, "model"),
            "algorithm": self._swapped(plan.algorithm, "algorithm"),
        }
        return plan.model_copy(update=sections)

    def _swapped(self, section: WithCode, kind: str) -> WithCode:
        if section.factory is None:
            return section
        if own := self._own.get(section.factory):
            return section.model_copy(update={"factory": own})
        # Only a name that is harmless to paste is offered as an option.
        is_plain = re.fullmatch(r"[\w.-]+:\w+", section.factory, re.A)
        option = shlex.quote(section.factory) if is_plain else "FILE.py:NAME"
        raise InputError(
            f"The job's {kind} is the code {section.factory[:200]!r}, which this device may not "
            f"run. Get that code from the job's owner, read it, and add --allow {option}."
        )


def _located(reference: str) -> str:
    if not re.fullmatch(CODE_REFERENCE, reference):
        raise InputError(
            f"--allow {reference}: give file.py:name or package.module:name, as the job does."
        )
    if not is_file(reference):
        return reference
    file, _, name = reference.rpartition(":")
    path = expanded(file).absolute()
    if not (exists(path) and path.is_file()):
        raise InputError(f"--allow {reference}: there is no file {path}.")
    return f"{path}:{name}"


def _as_planned(reference: str) -> str:
    """A plan names a file without its folder."""
    source, _, name = reference.rpartition(":")
    return f"{PureWindowsPath(source).name}:{name}"
