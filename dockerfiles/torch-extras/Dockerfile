# Extensions of torch, on an image that has torch in /opt/venv. Each compiles in a stage of its own, so that a change
# to one leaves the others' layers cached.
# Named contexts: nightly-torch, devel (a base image of the same OS and CUDA), and the sources of the wanted extras.
# hadolint global ignore=DL3006,DL3022

# The names of up to three further sources.
ARG EXTRA_1=scratch EXTRA_2=scratch EXTRA_3=scratch

# A named context replaces the stage of its name. An extra without one stays empty, and is left out.
FROM scratch AS deepspeed
FROM scratch AS apex
FROM scratch AS xformers
FROM scratch AS flash-attention
FROM scratch AS transformer-engine
FROM ${EXTRA_1} AS extra-1
FROM ${EXTRA_2} AS extra-2
FROM ${EXTRA_3} AS extra-3

FROM devel AS builder
ENV PATH=/opt/venv/bin:$PATH
COPY common /recipe/common
COPY --from=nightly-torch /opt/venv/system-packages.txt /
RUN /recipe/common/make-venv.sh ccache git libaio-dev && /recipe/common/mend-nvcc.sh && mkdir /wheels && \
    xargs -a /system-packages.txt /recipe/common/apt-install.sh --or-newer && \
    if dpkg --status libnccl2 >/dev/null 2>&1; then /recipe/common/install-nccl.sh; fi
COPY torch-extras/build.sh /recipe/torch-extras/
ARG ACCEPT_NVCC_BUG MAX_JOBS GIB_PER_JOB=5 CUDA_ARCHS="7.5 8.0 8.6 8.9 9.0a 10.0 12.0"

FROM builder AS deepspeed-wheel
ARG DEEPSPEED_OPS="cpu_adam fused_adam async_io"
RUN --mount=from=deepspeed,target=/src/deepspeed,rw --mount=from=nightly-torch,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache --mount=type=cache,id=slots,target=/slots \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-max-size-ccache \
    /recipe/torch-extras/build.sh deepspeed

FROM builder AS apex-wheel
ARG APEX_EXTENSIONS
RUN --mount=from=apex,target=/src/apex,rw --mount=from=nightly-torch,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache --mount=type=cache,id=slots,target=/slots \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-max-size-ccache \
    /recipe/torch-extras/build.sh apex

FROM builder AS xformers-wheel
RUN --mount=from=xformers,target=/src/xformers,rw --mount=from=nightly-torch,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache --mount=type=cache,id=slots,target=/slots \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-max-size-ccache \
    /recipe/torch-extras/build.sh xformers

FROM builder AS flash-attention-wheel
RUN --mount=from=flash-attention,target=/src/flash-attention,rw --mount=from=nightly-torch,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache --mount=type=cache,id=slots,target=/slots \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-max-size-ccache \
    /recipe/torch-extras/build.sh flash-attention

FROM builder AS transformer-engine-wheel
RUN --mount=from=transformer-engine,target=/src/transformer-engine,rw --mount=from=nightly-torch,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache --mount=type=cache,id=slots,target=/slots \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-max-size-ccache \
    /recipe/torch-extras/build.sh transformer-engine

FROM builder AS extra-1-wheel
ARG EXTRA_1 EXTRA_1_ENV
RUN --mount=from=extra-1,target=/src/$EXTRA_1,rw --mount=from=nightly-torch,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache --mount=type=cache,id=slots,target=/slots \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-max-size-ccache \
    env --split-string "$EXTRA_1_ENV" /recipe/torch-extras/build.sh "$EXTRA_1"

FROM builder AS extra-2-wheel
ARG EXTRA_2 EXTRA_2_ENV
RUN --mount=from=extra-2,target=/src/$EXTRA_2,rw --mount=from=nightly-torch,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache --mount=type=cache,id=slots,target=/slots \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-max-size-ccache \
    env --split-string "$EXTRA_2_ENV" /recipe/torch-extras/build.sh "$EXTRA_2"

FROM builder AS extra-3-wheel
ARG EXTRA_3 EXTRA_3_ENV
RUN --mount=from=extra-3,target=/src/$EXTRA_3,rw --mount=from=nightly-torch,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache --mount=type=cache,id=slots,target=/slots \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-max-size-ccache \
    env --split-string "$EXTRA_3_ENV" /recipe/torch-extras/build.sh "$EXTRA_3"

FROM scratch AS wheels
COPY --from=deepspeed-wheel /wheels /wheels
COPY --from=apex-wheel /wheels /wheels
COPY --from=xformers-wheel /wheels /wheels
COPY --from=flash-attention-wheel /wheels /wheels
COPY --from=transformer-engine-wheel /wheels /wheels
COPY --from=extra-1-wheel /wheels /wheels
COPY --from=extra-2-wheel /wheels /wheels
COPY --from=extra-3-wheel /wheels /wheels

FROM nightly-torch
RUN --mount=target=/recipe --mount=from=wheels,source=/wheels,target=/wheels \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    /recipe/torch-extras/install.sh
