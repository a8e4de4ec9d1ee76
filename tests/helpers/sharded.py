"""Gives a lab's image shards. A `compile` stores a file in the cache, unless it is there."""

FILES = [f"file-{number}" for number in range(6)]
DOCKERFILE = """\
FROM base AS part
ARG N SHARD SHARDS
RUN --mount=from=up,target=/src --mount=type=cache,id=objects,target=/cache sh /src/build.sh

FROM base
ARG N
RUN --mount=from=up,target=/src --mount=type=cache,id=objects,target=/cache sh /src/build.sh
"""
SCRIPT = """
mkdir /out; turn=0
for name in {files} own-$N; do
    [ $((turn++ % ${{SHARDS:-1}})) = ${{SHARD:-0}} ] || continue
    [ -e /cache/$name ] || {{ echo compiled $name; echo $name | md5sum > /cache/$name; }}
    cp /cache/$name /out
done
"""


def use_shards(lab, count, before=""):
    lab.write("app/Dockerfile", DOCKERFILE)
    lab.up.commit({"build.sh": before + SCRIPT.format(files=" ".join(FILES))})
    lab.app |= {"caches": ["objects"], "shards": {"target": "part", "count": count}}
    lab.config["caches"] = {"objects": {"key": "all"}}
