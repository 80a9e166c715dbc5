"""What a job's pods need beside them: the Service, the manifest, the code and the credentials."""

from base64 import b64decode, b64encode
from collections.abc import Mapping

from fedfare_core.cluster.json_text import json_text
from fedfare_core.cluster.kinds import Object
from fedfare_core.cluster.names import AGGREGATOR_PORT, JobKey
from fedfare_core.devices.routes import DEFAULT_PORT
from fedfare_core.outputs import JOB_FILE
from fedfare_operator.children.metadata import child_metadata, selector


def aggregator_ports(spec: Object) -> dict[str, int]:
    """Devices have a port of their own, so that an Ingress shows neither status nor metrics."""
    return {"http": AGGREGATOR_PORT} | ({"devices": DEFAULT_PORT} if "realDevices" in spec else {})


def service(key: JobKey, spec: Object) -> Object:
    numbers = aggregator_ports(spec).items()
    ports = [{"name": name, "port": number, "targetPort": name} for name, number in numbers]
    return {
        "metadata": child_metadata(key, "aggregator"),
        "spec": {"selector": selector(key, "aggregator"), "ports": ports},
    }


def manifest_map(key: JobKey, manifest: Object) -> Object:
    text = json_text(manifest, indent=2)
    return {"metadata": child_metadata(key, "job"), "data": {JOB_FILE: text}}


def code_copy(key: JobKey, original: Object) -> Object:
    """So that a worker that starts after an edit still runs the code that the others run."""
    files: Object = {part: original[part] for part in ("data", "binaryData") if part in original}
    return {"metadata": child_metadata(key, "code"), "immutable": True, **files}


def secret(metadata: Object, values: Mapping[str, str]) -> Object:
    data = {name: b64encode(value.encode()).decode() for name, value in values.items()}
    return {"metadata": metadata, "data": data}


def secret_values(stored: Object | None) -> dict[str, str]:
    data = (stored or {}).get("data") or {}
    return {name: b64decode(value).decode(errors="replace") for name, value in data.items()}
