"""A pod's service to real devices. Its port is its own, so an Ingress exposes nothing else."""

import logging
from contextlib import ExitStack

from pydantic import TypeAdapter

from fedfare_aggregator.devices.desk import Offer
from fedfare_aggregator.devices.gateway import Gateway
from fedfare_aggregator.devices.waiting import PausedError
from fedfare_aggregator.service.pod import Pod
from fedfare_core.cluster.layout import PREPARED_PREFIX
from fedfare_core.cluster.settings import DEVICE_KEYRING
from fedfare_core.devices.address import Address
from fedfare_core.errors import InputError
from fedfare_core.outputs import Result
from fedfare_core.spec import FLJob
from fedfare_core.store import MissingKeyError

log = logging.getLogger(__name__)

# Devices' traffic is billed from the diary, and goes on while no round ends.
_DIARY_SECONDS = 30
# Beside the prepared data, so that it goes when the job ends.
_OFFER_KEY = f"{PREPARED_PREFIX}offer.json"


def serve_devices(pod: Pod, job: FLJob, until: ExitStack) -> None:
    if job.spec.real_devices is None:
        return
    if (keyring := pod.settings.device_keyring) is None:
        raise InputError(f"realDevices: {DEVICE_KEYRING} is not set. Upgrade the operator.")

    def waiting(message: str) -> None:
        _mind(pod)
        pod.monitor.waiting("WaitingForDevices", message)

    pod.gateway = Gateway(job, waiting)
    url = until.enter_context(pod.gateway.serving(Address("", pod.settings.device_port), keyring))
    log.info("Serving devices at %s", url)


def keep_offer(pod: Pod) -> None:
    """For a successor that finds the training over, and so opens no run to make the plan."""
    if pod.gateway and (offer := pod.gateway.desk.offer):
        pod.store.put(_OFFER_KEY, TypeAdapter(Offer).dump_json(offer))


def release(pod: Pod, result: Result) -> None:
    """Call before the status says that the job has ended, since the pod is then removed."""

    def waiting(message: str) -> None:
        _mind(pod)
        # However long this takes, the job has not stalled.
        pod.monitor.progressed(reason="Releasing", message=message)

    if pod.gateway is None:
        return
    desk = pod.gateway.desk
    try:
        desk.offer = desk.offer or TypeAdapter(Offer).validate_json(pod.store.get(_OFFER_KEY))
    except MissingKeyError:
        return  # A predecessor has seen the release to its end.
    pod.monitor.report(state="Running", round=result.rounds, accuracy=result.accuracy)
    pod.gateway.release(result, pod.store, waiting, pod.settings.release_url)


def _mind(pod: Pod) -> None:
    if pod.shutdown.requested:
        raise PausedError
    if pod.seconds_since_the_diary > _DIARY_SECONDS:
        pod.save_diary()
