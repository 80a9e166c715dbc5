"""JSON for a reader of YAML, such as server-side apply, or a pod that loads its job."""

import json
import re

# YAML refuses these, or takes them for white space. Escaping all but ASCII would not do: the API
# server refuses the pair of escapes that JSON writes for an emoji.
_ALTERED = re.compile("[\x7f-\xa0\u2028\u2029\ufeff\ufffe\uffff]")


def json_text(value: object, indent: int | None = None) -> str:
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return _ALTERED.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
