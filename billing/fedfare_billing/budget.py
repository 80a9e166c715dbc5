"""When a bill suspends its job, on one machine or on a cluster."""

from decimal import Decimal

from fedfare_billing.money import dollars


def budget_reached(spent: Decimal, max_usd: float) -> str | None:
    """What to tell the job's author, or None while there is money left."""
    # As it was written: the float nearest to 0.1 is a little more.
    budget = Decimal(str(max_usd))
    if spent < budget:
        return None
    return (
        f"The bill of {dollars(spent)} has reached the budget of {dollars(budget)}. "
        "Raise budget.maxUSD to resume."
    )
