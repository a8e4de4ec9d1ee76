# One recipe for nightly and the ccache server. devel, runtime and source are named contexts.
# hadolint global ignore=DL3006,DL3022

FROM devel AS build
ARG CUDA NCCL CCACHE_REMOTE_STORAGE
COPY CMakeLists.txt main.cpp counted.sh compile.sh /recipe/
RUN --network=none --mount=from=source,target=/src --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=tmpfs,target=/objects sh /recipe/compile.sh

FROM runtime
COPY --from=build /out /app
