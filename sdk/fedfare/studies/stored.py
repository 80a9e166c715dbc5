"""A run's files, as the analysis takes them."""

from fedfare.studies.folder import StudyFolder
from fedfare_core.errors import InputError
from fedfare_core.outputs import RESULT_FILE, ROUNDS_FILE, Result, read_rounds
from fedfare_core.studies import Run


def stored_run(folder: StudyFolder, place: str, target: float | None) -> Run:
    """A run that failed or has not ended is one too, and says so."""
    outcome = folder.outcome(place)
    if outcome is None or outcome.state == "Suspended":
        return Run(state="Unfinished", message=outcome.message if outcome else "", place=place)
    if not outcome.is_final:
        return Run(state="Failed", message=outcome.message, place=place)
    home = folder.root / place
    rounds, mend = home / ROUNDS_FILE, f"Remove {home} to run it again."
    try:
        if (result := folder.read(f"{place}/{RESULT_FILE}", Result)) is None:
            raise InputError(f"{home / RESULT_FILE} is gone.")
        with rounds.open("rb") as lines:
            return Run.of(result, read_rounds(lines, rounds), target, place)
    except OSError as error:
        raise InputError(f"Cannot read {rounds}: {error.strerror}. {mend}") from None
    except InputError as error:
        raise InputError(f"{error} {mend}") from None
