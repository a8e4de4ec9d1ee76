"""BuildKit's layer cache costs a night no wait and no needless upload."""

import signal
from pathlib import Path

from nightly.registry.repository import Repository
from tests.helpers.lab import wait_until


def commands_naming(word):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [command] if word in (command := file.read_text(errors="replace")) else []
        except OSError:  # it has just ended
            continue
    return found


def test_checks_tags_and_children_do_not_wait_for_the_export(lab, proxy):
    lab.add_child()
    lab.app["checks"] = {"reads": {"run": "cat /version.txt"}}
    proxy.fail("PUT .*/manifests/layers-app", "stall")
    night = lab.start("build", "--date", lab.next_date())
    wait_until(lambda: lab.digest("app", "v-1") and lab.digest("child", "v-1"))
    assert night.poll() is None and commands_naming(f"{lab.name}/app:")

    night.send_signal(signal.SIGTERM)
    assert night.wait(10) == 143
    assert not commands_naming(f"{lab.name}/app:")


def test_a_base_in_the_same_registry_is_mounted_and_the_night_ends_with_the_export(lab, proxy):
    lab.app["bases"]["tools"] = lab.box.busybox(f"{lab.name}/tools:1", marker="tools").replace(
        lab.box.registry, proxy.address
    )
    lab.write("app/Dockerfile", "FROM tools AS made\nRUN date > /made\nFROM base\nCOPY --from=made /made /\n")
    del lab.app["sources"], lab.app["args"]
    (image,) = lab.night()["images"]
    assert "exporting cache to registry" in [step["name"] for step in image["steps"]]

    tools, cache = (Repository(f"{lab.registry}/{name}") for name in ("tools", "nightly-cache"))
    (layer,) = tools.existing("1").layers
    (exported,) = [cache.existing(tag) for tag in cache.tags() if tag.startswith("layers-")]
    assert layer["digest"] in [blob["digest"] for blob in exported.layers]
    assert proxy.count(f"PUT .*/nightly-cache/blobs/uploads/.*{layer['digest'][7:]}") == 0
    assert proxy.count(f"PUT .*/nightly-cache/blobs/uploads/.*{exported.fields['config']['digest'][7:]}") == 1
