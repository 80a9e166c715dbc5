"""The field reference, in Markdown."""

import json
from collections.abc import Iterator

from fedfare_core.spec import Spec
from fedfare_core.spec.job import MUTABLE_FIELDS
from fedfare_core.spec.rules import RULES
from fedfare_operator.generate.crd import FIXED_IMAGES, WholeStatus
from fedfare_operator.generate.schema import Schema, plain_schema

_TYPES = {"integer": "whole number", "string": "text", "boolean": "true or false"}
_LIMITS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def reference() -> str:
    spec = plain_schema(Spec)
    sections = {name: each for name, each in spec["properties"].items() if "properties" in each}
    others = {name: each for name, each in spec["properties"].items() if name not in sections}
    parts = [
        "# FLJob fields",
        "A default in brackets depends on other fields or on the data. `kubectl explain flj.spec` "
        "prints the same text, and an editor can check a job against "
        "[fljob.schema.json](fljob.schema.json).",
        f"Once a job is on a cluster, only these fields can change: {_code(MUTABLE_FIELDS)}. "
        f"The images ({_code(FIXED_IMAGES)}) cannot.",
        "## spec",
        _table(spec | {"properties": others}),
    ]
    for name, section in sections.items():
        parts += [f"## spec.{name}", section["description"], _table(section)]
    refusals = (f"| `{rule.field}` | {_cell(rule.message)} |" for rule in RULES)
    parts += [
        "## Combinations that are refused",
        "\n".join(("| Field | Why |", "|---|---|", *refusals)),
        "## status",
        _table(plain_schema(WholeStatus)),
    ]
    return "\n\n".join(parts) + "\n"


def _table(section: Schema) -> str:
    header = ("| Field | Value | Default | Meaning |", "|---|---|---|---|")
    return "\n".join((*header, *_rows(section, "")))


def _rows(section: Schema, prefix: str) -> Iterator[str]:
    for name, field in section.get("properties", {}).items():
        default = "required" if name in section.get("required", ()) else ""
        if field.get("default", {}) != {}:
            default = "`" + json.dumps(field["default"]).strip('"') + "`"
        yield f"| `{prefix}{name}` | {_value(field)} | {default} | {_cell(field['description'])} |"
        for keyword, step in (("items", "[]."), ("additionalProperties", ".NAME.")):
            if isinstance(field.get(keyword), dict):
                yield from _rows(field[keyword], prefix + name + step)
        yield from _rows(field, f"{prefix}{name}.")


def _value(field: Schema) -> str:
    if "anyOf" in field:
        return " or ".join(map(_value, field["anyOf"]))
    if "enum" in field or "const" in field:
        return _code(field.get("enum") or (field["const"],))
    if field["type"] == "array":
        return f"list of {_value(field['items'])}"
    if field["type"] == "object":
        inner = field.get("additionalProperties")
        if isinstance(inner, dict):
            return f"map of {_value(inner)}"
        return "section" if "properties" in field else "map"
    limits = [f"{sign} {field[limit]:,}" for limit, sign in _LIMITS.items() if limit in field]
    return ", ".join((_TYPES.get(field["type"]) or field["type"], *limits))


def _code(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _cell(text: str) -> str:
    return text.replace("|", "\\|")
