# One recipe for nightly and every peer. devel, runtime, torch-source and triton-source are named contexts.
# The network is named here because the private engine has no bridge, and bake 0.13 has no setting for it.
# hadolint global ignore=DL3006,DL3022

# nightly hands in a finished image instead of the stage.
ARG TRITON=triton-image

FROM devel AS triton-build
ARG TRITON_FLAGS CCACHE_REMOTE_STORAGE LAUNCHER=ccache
COPY compile.sh /
RUN --network=none --mount=from=triton-source,target=/src --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=secret,id=nightly-share sh /compile.sh triton "$TRITON_FLAGS"

FROM runtime AS triton-image
COPY --from=triton-build /out /app

FROM ${TRITON} AS chosen-triton

FROM devel AS torch-build
ARG TORCH_FLAGS CCACHE_REMOTE_STORAGE LAUNCHER=ccache
COPY compile.sh /
RUN --network=none --mount=from=torch-source,target=/src --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=secret,id=nightly-share sh /compile.sh torch "$TORCH_FLAGS"

FROM runtime AS torch-image
COPY --from=chosen-triton /app /app
COPY --from=torch-build /out /app
