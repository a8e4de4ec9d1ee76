import json
import subprocess
import tarfile

from nightly.registry.repository import Repository
from sandbox.fakes.httpd import Answer, serve
from tests.helpers.lab import DOCKERFILE

CHILD = """\
FROM app
ARG TEXT
RUN --network=none --mount=from=extra,target=/extra cat /version.txt /extra/pkg/word > /seen && echo "$TEXT" >> /seen \\
    && cp /token /differs-by-cell
"""


def upload_the_base_layer(lab, image):
    """The registry hides a blob while a second client uploads it, and then refuses the first one's manifest.

    bake does not try again, so no two targets may upload the same blob. They share only the base's layer.
    """
    base = Repository(lab.base)
    [layer] = base.existing("1").fields["layers"]
    Repository(f"{lab.registry}/{image}").put_blob(base.blob(layer["digest"]), layer["mediaType"])


def test_buildx_bake_builds_the_exported_file(lab):
    lab.cells(1, 2)
    # Old releases of buildx ignore a bake file's `network`, and the sandbox has no bridge.
    lab.write("app/Dockerfile", DOCKERFILE.replace("RUN", "RUN --network=none"))
    child = lab.add_child()
    lab.write("child/Dockerfile", CHILD)
    child |= {"sources": ["extra"], "args": {"TEXT": "${HOME} %{ if }"}}
    lab.write("sdist/pkg/word", "released\n")
    lab.write("sdist/setup.py", "")
    with tarfile.open(lab.folder / "extra.tar.gz", "w:gz") as archive:
        archive.add(lab.folder / "sdist", "extra-1.0")

    def index(request):
        page = b'<a href="extra-1.0.tar.gz">extra-1.0.tar.gz</a>'
        return Answer(body=page if request.path.endswith("/") else (lab.folder / "extra.tar.gz").read_bytes())

    for image in ("app", "child"):
        upload_the_base_layer(lab, image)
    with serve(index) as host:
        lab.config["sources"]["extra"] = {"pypi": "extra", "index": f"http://{host}"}
        lab.write("docker-bake.json", lab.run("bake", "--date", lab.next_date()).stdout)
        lab.up.commit({"version.txt": "too late\n"})
        command = ["docker", "buildx", "bake", "--push", "--progress=plain"]
        baked = subprocess.run(command, cwd=lab.folder, env=lab.env, capture_output=True, text=True)

    assert baked.returncode == 0, baked.stderr
    assert lab.tags("app") == lab.tags("child") == ["v-1", "v-1-26010105", "v-2", "v-2-26010105"]
    assert lab.read(f"{lab.registry}/child:v-2", "/seen") == "1.0\nreleased\n${HOME} %{ if }"


def test_a_ref_gets_the_tags_of_a_scope(lab):
    baked = json.loads(lab.run("bake", "--ref", f"up={lab.up.commit({'version.txt': '2.0'})}").stdout)
    tags = [tag for target in baked["target"].values() for tag in target.get("tags", ())]
    assert len(tags) == 2 and all(tag.startswith(f"{lab.registry}/app:ref-") for tag in tags)
