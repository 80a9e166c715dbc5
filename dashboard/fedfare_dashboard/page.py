"""Renders the templates. A page is one file that opens offline, and every value in it is text."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedfare_billing.money import dollars, exact_dollars, grouped
from fedfare_core.quantities import count_text, duration_text, size_text


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("fedfare_dashboard"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        dollars=dollars,
        exact_dollars=exact_dollars,
        grouped=grouped,
        count=count_text,
        size=size_text,
        duration=duration_text,
    )
    return environment
