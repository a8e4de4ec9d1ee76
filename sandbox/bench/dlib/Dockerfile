# devel, runtime, common and source are named contexts.
# hadolint global ignore=DL3006,DL3022

FROM devel AS builder
ARG CUDA NCCL PROJECT
COPY CMakeLists.txt main.cpp compile.sh /recipe/
COPY --from=common shard.py /recipe/

FROM builder AS shard
ARG SHARD SHARDS
RUN --mount=from=source,target=/src --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=tmpfs,target=/objects sh /recipe/compile.sh

FROM builder AS build
RUN --mount=from=source,target=/src --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=tmpfs,target=/objects sh /recipe/compile.sh

FROM runtime
COPY --from=build /out /app
