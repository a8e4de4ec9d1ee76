# The triton wheel, in /wheels. It brings its own LLVM and ptxas, so one build serves every CUDA version of an OS.
# Named contexts: os (a base image) and triton (a checkout, or a wheel).
# hadolint global ignore=DL3006,DL3022,SC2086

FROM os AS toolchain
ENV PATH=/opt/venv/bin:$PATH
COPY common /recipe/common
ARG TRITON_PACKAGES
RUN /recipe/common/make-venv.sh ccache git libxml2-dev zlib1g-dev $TRITON_PACKAGES

FROM toolchain AS ready
COPY triton/build.sh triton/probe.py /recipe/triton/
ARG TRITON_COMMIT TRITON_ENV TRITON_PINS MAX_JOBS GIB_PER_JOB=2

FROM ready AS builder
RUN --mount=from=triton,target=/src/triton,rw \
    --mount=from=toolchain,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=cache,id=triton-downloads,target=/root/.triton,sharing=locked \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-limits \
    --mount=type=secret,id=nightly-max-size-ccache \
    env --split-string "$TRITON_ENV" /recipe/triton/build.sh

# The same, but only for one part of the objects, which stay in the cache.
FROM ready AS compile-shard
ARG SHARD SHARDS SHARD_NIGHT
RUN --mount=from=triton,target=/src/triton,rw \
    --mount=from=toolchain,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=cache,id=triton-downloads,target=/root/.triton,sharing=locked \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-limits \
    --mount=type=secret,id=nightly-max-size-ccache \
    env --split-string "$TRITON_ENV" /recipe/triton/build.sh

FROM scratch
COPY --from=builder /wheels /wheels
