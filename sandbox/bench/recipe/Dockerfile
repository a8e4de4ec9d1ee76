# One recipe for nightly and every peer. devel, runtime and source are named contexts.
# The network is named here because the private engine has no bridge, and bake 0.13 has no setting for it.
# hadolint global ignore=DL3006,DL3022

FROM devel AS build
ARG CUDA NCCL PADDING CCACHE_REMOTE_STORAGE
COPY compile.sh padded-g++.sh /
RUN --network=none --mount=from=source,target=/src --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=tmpfs,target=/objects --mount=type=secret,id=nightly-share sh /compile.sh

FROM runtime
COPY --from=build /out /app
