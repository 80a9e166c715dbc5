"""What cannot work with real devices, or would have no effect."""

from operator import ge, gt

from fedfare_core.spec.conditions import given, holds, is_not, is_one_of
from fedfare_core.spec.rule import Rule

_REAL = given("realDevices")
ALL_REAL = (_REAL & ~given("realDevices.count")) | holds(
    "{} >= {}", ge, "realDevices.count", "clients.count"
)

DEVICE_RULES = (
    Rule(
        "realDevices",
        "centralized training has no devices. Remove the section.",
        _REAL & is_one_of("algorithm.name", "centralized"),
    ),
    Rule(
        "realDevices.count",
        "real devices take the place of clients, and there are not that many. Lower it, or raise "
        "clients.count.",
        holds("{} > {}", gt, "realDevices.count", "clients.count"),
    ),
    Rule(
        "simulation",
        "every client is a real device, so nothing is simulated. Remove the section, or set "
        "realDevices.count below clients.count.",
        ALL_REAL & given("simulation"),
    ),
    Rule(
        "realDevices.minReports",
        "a round cannot have that many real devices, so none would start. Lower it.",
        holds("{} > {}", gt, "realDevices.minReports", "realDevices.count")
        | holds("{} > {}", gt, "realDevices.minReports", "clients.perRound"),
    ),
    Rule(
        "realDevices.minReports",
        "there are no simulated clients to go on with. Raise it to 1.",
        ALL_REAL & is_one_of("realDevices.minReports", 0),
    ),
    Rule(
        "realDevices",
        "coop and fedbuff never wait for a cohort. Remove minReports and selectionSeconds.",
        is_one_of("algorithm.name", "coop", "fedbuff")
        & given("realDevices.minReports", "realDevices.selectionSeconds"),
    ),
    Rule(
        "realDevices.checkInSeconds",
        "a selected device would hear of its task too late. Keep it below roundTimeoutSeconds.",
        holds("{} >= {}", ge, "realDevices.checkInSeconds", "realDevices.roundTimeoutSeconds"),
    ),
    Rule(
        "evaluate.every",
        "the job has no test rows to evaluate on. Add data.test, or remove it.",
        is_not("evaluate.every", 1) & ~given("data.source", "data.test"),
    ),
    Rule(
        "privacy.repeatable",
        "noise that follows from the job's seed would not protect real devices. Remove it.",
        _REAL & is_one_of("privacy.repeatable", True),
    ),
    Rule(
        "privacy.secureAggregation",
        "costOnly masks nothing, and only simulated clients can play it. Use masked or none.",
        _REAL & is_one_of("privacy.secureAggregation", "costOnly"),
    ),
)
