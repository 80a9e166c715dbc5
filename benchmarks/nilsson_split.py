"""Nilsson et al.'s methods on non-IID data as their notebook deals it out.

`python -m benchmarks.nilsson_split [OUT]` runs one fold in OUT (runs/nilsson-split). It shows how
much of the distance between our non-IID figures and theirs comes from the partition.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

import fedfare
from fedfare.reproductions.catalogue import FOLDER
from fedfare_core.data import LocalLocator, prepare
from fedfare_core.spec.data import Data
from fedfare_core.spec.yaml_text import read_yaml

_FOLDS, _CLIENTS, _SHARDS_A_CLIENT = 5, 100, 2


def write_split(file: Path) -> None:
    """Each fifth is sorted by label and then by pixels, so a shard holds look-alike images."""
    mnist, random = prepare(Data(source="mnist"), 0, LocalLocator(Path())), np.random.default_rng(0)
    x = np.concatenate([mnist.train.x, mnist.test.x]).reshape(-1, 28, 28)
    y = np.concatenate([mnist.train.y, mnist.test.y])
    held_out, *fifths = np.split(random.permutation(len(y)), _FOLDS)
    rows = [row for fifth in fifths for row in sorted(fifth, key=lambda i: (y[i], x[i].tobytes()))]
    # A client gets the shards at the same two places in every fifth.
    owners = random.permutation(_CLIENTS * _SHARDS_A_CLIENT) // _SHARDS_A_CLIENT
    clients = np.tile(np.repeat(owners, len(held_out) // len(owners)), len(fifths))
    np.savez(file, x=x[rows], y=y[rows], client=clients, x_test=x[held_out], y_test=y[held_out])


def _shipped(part: str) -> dict[str, Any]:
    study: dict[str, Any] = read_yaml(FOLDER / "nilsson-2018" / f"{part}.yaml")[0].value
    return study


def main() -> None:
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/nilsson-split")
    out.mkdir(parents=True, exist_ok=True)
    if not (file := out / "split.npz").exists():
        write_split(file)
    study = _shipped("comparison")
    study["spec"]["variants"] |= _shipped("unfiltered")["spec"]["variants"]
    unwanted = ("grid", "folds", "job.clients", "variants.centralized", "variants.coop")
    changes = {**dict.fromkeys(unwanted), "repeats": 1, "job.data.source": str(file)}
    for variant in fedfare.study(study, out / "study", overrides=changes).variants:
        print(variant.name, f"{variant.score.mean:.2%}" if variant.score else "failed")


if __name__ == "__main__":
    main()
