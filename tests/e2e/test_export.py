from tests.helpers.lab import wheels


def test_each_platform_can_be_exported(lab):
    lab.write("app/Dockerfile", "FROM scratch\nARG TARGETARCH\nCOPY $TARGETARCH /wheels/a.whl\n")
    for processor in ("amd64", "arm64"):
        lab.write(f"app/{processor}", processor)
    lab.config["images"]["app"] = {"context": "app", "platforms": ["linux/amd64", "linux/arm64"]}
    lab.night()
    assert lab.json("show", "v-1")["images"][0]["platform"] == "linux/amd64"
    assert wheels(lab, "--platform", "linux/arm64") == {"a.whl": "arm64"}


def test_the_only_cells_wheels_are_added_to_an_index(lab):
    lab.write("app/Dockerfile", "FROM base\nRUN mkdir /wheels && echo 1 > /wheels/up-1-py3-none-any.whl\n")
    lab.night()
    added = [lab.json("export", "--index", "-o", "simple")["files"] for _ in range(2)]
    assert added == [[{"path": "up/up-1-py3-none-any.whl", "size": 2}], []]
    assert 'href="up-1-py3-none-any.whl#sha256=' in (lab.folder / "simple/up/index.html").read_text()
