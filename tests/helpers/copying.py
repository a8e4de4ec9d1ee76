"""Images for copying between real registries."""

import json
import os

from nightly.config.model import Config
from nightly.plan.model import BUILD_LABEL
from nightly.publish.reconcile import Reconciler
from nightly.records.history import Tag
from nightly.registry.repository import OCI_CONFIG, OCI_MANIFEST, Manifest

LAYER = "application/vnd.oci.image.layer.v1.tar"


def push(store, *tags, content=None, labels=(BUILD_LABEL,), architecture="amd64"):
    """Pushes a new image `app`, and gives its digest."""
    app = store.registry.repository("app")
    layer = app.put_blob(content or os.urandom(100), LAYER)
    config = {
        "os": "linux",
        "architecture": architecture,
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        "config": {"Labels": dict.fromkeys(labels, "")},
    }
    manifest = Manifest.of(OCI_MANIFEST, config=app.put_blob(json.dumps(config).encode(), OCI_CONFIG), layers=[layer])
    for tag in tags or [manifest.digest]:
        app.put_manifest(tag, manifest)
    return manifest.digest


def mirror(store, addresses, *tags, **settings):
    Reconciler(store, Config(mirrors=addresses, **settings)).mirrors.follow([Tag("app", tag) for tag in tags])
