# The triton wheel, in /wheels. It brings its own LLVM and ptxas, so one build serves every CUDA version of an OS.
# Named contexts: os (a base image) and triton (the source).
# hadolint global ignore=DL3006,DL3022

FROM os AS builder
ENV PATH=/opt/venv/bin:$PATH
COPY common /recipe/common
RUN /recipe/common/make-venv.sh ccache git libxml2-dev zlib1g-dev

COPY triton/build.sh /recipe/triton/
ARG TRITON_COMMIT MAX_JOBS GIB_PER_JOB=2
RUN --mount=from=triton,target=/src/triton,rw \
    --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=cache,id=triton-downloads,target=/root/.triton,sharing=locked \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-max-size-ccache \
    /recipe/triton/build.sh

FROM scratch
COPY --from=builder /wheels /wheels
