"""Writes an image of buildah's to standard output, without the layers that the node has.

usage: image_archive.py STORAGE NAME <DIGESTS-THAT-THE-NODE-HAS

`buildah push` would copy every layer each time, which takes a minute for torch's.
"""

import hashlib
import io
import json
import subprocess
import sys
import tarfile

_OCI = "application/vnd.oci.image"

storage, name = sys.argv[1:]
present = set(sys.stdin.read().split())
tool = ["containers-storage", f"--graph={storage}/storage", f"--run={storage}/run"]


def ask(*question: str) -> bytes:
    return subprocess.run([*tool, *question], stdout=subprocess.PIPE, check=True).stdout


def add(archive: tarfile.TarFile, path: str, size: int, stream: io.IOBase) -> None:
    entry = tarfile.TarInfo(path)
    entry.size = size
    archive.addfile(entry, stream)


def add_blob(archive: tarfile.TarFile, kind: str, content: bytes) -> dict[str, object]:
    digest = hashlib.sha256(content).hexdigest()
    add(archive, f"blobs/sha256/{digest}", len(content), io.BytesIO(content))
    return {"mediaType": f"{_OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}


def add_layers(archive: tarfile.TarFile, top: str | None) -> list[dict[str, object]]:
    if not top:
        return []
    (layer,) = json.loads(ask("layer", "--json", top))
    digest, size = layer["diff-digest"], layer["diff-size"]
    if digest not in present:
        command = [*tool, "diff", "--uncompressed", top]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as diff:
            add(archive, f"blobs/{digest.replace(':', '/')}", size, diff.stdout)
    described = {"mediaType": f"{_OCI}.layer.v1.tar", "digest": digest, "size": size}
    return [*add_layers(archive, layer.get("parent")), described]


(image,) = json.loads(ask("image", "--json", name))
with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", bufsize=2**16) as archive:
    config = ask("get-image-data", image["id"], f"sha256:{image['id']}")
    manifest = {
        "schemaVersion": 2,
        "config": add_blob(archive, "config.v1+json", config),
        "layers": add_layers(archive, image["layer"]),
    }
    entry = add_blob(archive, "manifest.v1+json", json.dumps(manifest).encode())
    entry["annotations"] = {"io.containerd.image.name": name}
    for path, document in (
        ("oci-layout", {"imageLayoutVersion": "1.0.0"}),
        ("index.json", {"schemaVersion": 2, "manifests": [entry]}),
    ):
        content = json.dumps(document).encode()
        add(archive, path, len(content), io.BytesIO(content))
