"""Files laid out as Hugging Face's cache keeps them."""

import hashlib
import os

#: In "mixed", only weights are in the shared store, as when the other files are small.
LAYOUTS = "classic", "shared", "mixed"


def _link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def cached(folder, hub, layout="shared", repository="models--org--model"):
    """Put the files of `folder` in the cache at `hub`, and give their snapshot's folder."""
    snapshot = hub / repository / "snapshots" / ("5e" * 20)
    for file in [one for one in folder.rglob("*") if one.is_file()]:
        data = file.read_bytes()
        real = blob = hub / repository / "blobs" / hashlib.sha256(data).hexdigest()
        if layout == "shared" or (layout == "mixed" and file.suffix not in (".onnx", ".json")):
            name = hashlib.sha3_256(data).hexdigest()
            _link(blob, real := hub / "blobs" / name[:2] / name)
        real.parent.mkdir(parents=True, exist_ok=True)
        real.write_bytes(data)
        _link(snapshot / file.relative_to(folder), blob)
    return snapshot
