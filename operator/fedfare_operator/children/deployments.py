"""The Deployments of a job's aggregator and workers. Their pods meet the restricted level."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fedfare_core.cluster import settings as variables
from fedfare_core.cluster.billing_access import POD_FINALIZER
from fedfare_core.cluster.kinds import Object
from fedfare_core.cluster.names import AGGREGATOR_PORT, GROUP, KEYRING_KEY, JobKey
from fedfare_core.outputs import JOB_FILE
from fedfare_core.spec.pods import Workers
from fedfare_operator.children.metadata import (
    Component,
    child_metadata,
    child_name,
    labels,
    selector,
)
from fedfare_operator.children.resources import whole_cores, with_default_requests
from fedfare_operator.children.supplies import aggregator_ports
from fedfare_operator.settings import Settings
from fedfare_operator.status import Started

_INPUTS_ANNOTATION = f"{GROUP}/inputs"
_USER = 65532
_JOB_FOLDER, _CODE_FOLDER, _CACHE_FOLDER = "/fedfare/job", "/fedfare/code", "/fedfare/cache"
_KEYRING_FOLDER = "/fedfare/devices"


@dataclass(frozen=True)
class Plan:
    """All that a job's pods are made from. `credentials` are the variables in the job's Secret."""

    key: JobKey
    spec: Object
    started: Started
    credentials: Mapping[str, str]
    settings: Settings


def aggregator_deployment(plan: Plan) -> Object:
    health = {"httpGet": {"path": "/healthz", "port": "http"}, "timeoutSeconds": 10}
    container = {
        "image": plan.started.aggregator_image,
        "command": ["python", "-m", "fedfare_aggregator.service"],
        "ports": [{"name": n, "containerPort": p} for n, p in aggregator_ports(plan.spec).items()],
        "startupProbe": health | {"periodSeconds": 2, "failureThreshold": 150},
        "livenessProbe": health | {"periodSeconds": 20, "failureThreshold": 6},
    }
    section = plan.spec.get("aggregator", {})
    template = _template(plan, "aggregator", section, container)
    # It reads these once, so it is restarted when they change.
    _note_inputs(template, plan, section, *map(plan.spec.get, ("stop", "checkpoint", "forecast")))
    # Two at once would both write checkpoints.
    return _deployment(plan.key, "aggregator", 1, {"type": "Recreate"}, template)


def worker_deployment(plan: Plan) -> Object:
    health = {"httpGet": {"path": "/healthz", "port": "health"}, "periodSeconds": 2}
    # A frozen worker is replaced about when its tasks go out again. It would not hear a SIGTERM.
    frozen = {"timeoutSeconds": 6, "failureThreshold": 2, "terminationGracePeriodSeconds": 1}
    container = {
        "image": plan.started.worker_image,
        "command": ["python", "-m", "fedfare_worker.service"],
        # Any pod of a job listens on this port. Under this name the NetworkPolicy admits nobody.
        "ports": [{"name": "health", "containerPort": AGGREGATOR_PORT}],
        "startupProbe": health | {"timeoutSeconds": 10, "failureThreshold": 300},
        "livenessProbe": health | frozen,
    }
    section = dict(plan.spec.get("workers", {}))
    replicas = section.pop("replicas", Workers().replicas)
    template = _template(plan, "worker", section, container)
    _note_inputs(template, plan, section)
    # No extra pod, for which a quota or a GPU node may have no room.
    in_turns = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "50%"}}
    return _deployment(plan.key, "worker", replicas, in_turns, template)


def inputs_of(template: Object) -> str | None:
    """A digest of what the job asked of the pod. A newer operator or chart leaves it the same."""
    annotations: dict[str, str] = template["metadata"].get("annotations", {})
    return annotations.get(_INPUTS_ANNOTATION)


def _note_inputs(template: Object, plan: Plan, *sections: Object | None) -> None:
    text = json.dumps([dict(plan.credentials), *sections], sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    template["metadata"]["annotations"] = {_INPUTS_ANNOTATION: digest}


def _deployment(
    key: JobKey, component: Component, replicas: int, strategy: Object, template: Object
) -> Object:
    return {
        "metadata": child_metadata(key, component),
        "spec": {
            "replicas": replicas,
            "revisionHistoryLimit": 0,
            "selector": {"matchLabels": selector(key, component)},
            "strategy": strategy,
            "template": template,
        },
    }


def _template(plan: Plan, component: Component, section: Object, container: Object) -> Object:
    settings = plan.settings
    defaults = settings.worker_requests if component == "worker" else settings.aggregator_requests
    resources = with_default_requests(section.get("resources", {}), defaults)
    volumes = _volumes(plan, component)
    container = container | {
        "name": component,
        "imagePullPolicy": section.get("imagePullPolicy", settings.image_pull_policy),
        "env": _environment(plan, whole_cores(resources), volumes.keys()),
        "resources": resources,
        "volumeMounts": [{"name": v["name"], "mountPath": path} for path, v in volumes.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        "metadata": {
            "labels": labels(plan.key, component),
            "finalizers": [POD_FINALIZER] if settings.billing_service else [],
        },
        "spec": {
            "containers": [container],
            "volumes": list(volumes.values()),
            "nodeSelector": section.get("nodeSelector", {}),
            "tolerations": section.get("tolerations", []),
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            # As process 1, Python would ignore a SIGTERM that comes while it is still importing.
            "shareProcessNamespace": True,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _USER,
                "runAsGroup": _USER,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        },
    }


def _volumes(plan: Plan, component: Component) -> dict[str, Object]:
    volumes: dict[str, Object] = {
        "/tmp": {"name": "tmp", "emptyDir": {}},
        _CACHE_FOLDER: {"name": "cache", "emptyDir": {}},
        _JOB_FOLDER: {"name": "job", "configMap": {"name": child_name(plan.key, "job")}},
    }
    if "code" in plan.spec:
        volumes[_CODE_FOLDER] = {
            "name": "code",
            "configMap": {"name": child_name(plan.key, "code")},
        }
    if component == "aggregator" and "realDevices" in plan.spec:
        # A volume, which the kubelet keeps up to date, so that a revocation needs no restart.
        keyring = {"secretName": child_name(plan.key, "devices")}
        volumes[_KEYRING_FOLDER] = {"name": "devices", "secret": keyring}
    return volumes


def _environment(plan: Plan, cores: int, folders: Collection[str]) -> list[Object]:
    values = {
        "HOME": "/tmp",
        variables.JOB_FILE: f"{_JOB_FOLDER}/{JOB_FILE}",
        variables.JOB_NAMESPACE: plan.key.namespace,
        variables.JOB_NAME: plan.key.name,
        variables.JOB_UID: plan.key.uid,
        variables.CACHE: _CACHE_FOLDER,
        variables.CORES: str(cores),
        variables.CODE_DIR: _CODE_FOLDER if _CODE_FOLDER in folders else None,
        variables.RESUME_FROM_UID: plan.started.resume_from_uid,
    }
    if _KEYRING_FOLDER in folders:
        values[variables.DEVICE_KEYRING] = f"{_KEYRING_FOLDER}/{KEYRING_KEY}"
        values[variables.DEVICE_STORE_URL] = plan.settings.device_store_url
    secret = child_name(plan.key, "access")
    return [
        *({"name": name, "value": value} for name, value in values.items() if value),
        *(
            {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}}
            for name in plan.credentials
        ),
    ]
