"""A container's resources, and the cores that they amount to."""

from collections.abc import Mapping
from decimal import Decimal

from fedfare_core.cluster.kinds import Object
from fedfare_core.spec.pods import Quantity


def with_default_requests(resources: Object, defaults: Mapping[str, Quantity]) -> Object:
    """A resource with only a limit gets no default: Kubernetes then requests the limit."""
    limits = resources.get("limits", {})
    requests = {name: value for name, value in defaults.items() if name not in limits}
    given = {"requests": requests | resources.get("requests", {}), "limits": limits}
    return {kind: {name: str(each[name]) for name in each} for kind, each in given.items() if each}


def whole_cores(resources: Object) -> int:
    """Its CPU limit, or else its request, rounded down to at least one."""
    cpu = resources.get("limits", {}).get("cpu") or resources.get("requests", {}).get("cpu", "1")
    try:
        return max(1, int(Decimal(cpu.replace("m", "e-3"))))
    except ArithmeticError:
        # A larger suffix, as in 500M, which no node can meet. The scheduler says so.
        return 1
