# DeepSpeed, Apex and xFormers, on an image that has torch in /opt/venv.
# Named contexts: nightly-torch, devel (a base image of the same OS and CUDA), and the sources of the wanted extras.
# hadolint global ignore=DL3006,DL3022

# A named context replaces the stage of its name. An extra without one stays empty, and is left out.
FROM scratch AS deepspeed
FROM scratch AS apex
FROM scratch AS xformers

FROM devel AS builder
ENV PATH=/opt/venv/bin:$PATH
COPY common /recipe/common
COPY --from=nightly-torch /opt/venv/system-packages.txt /
RUN xargs -a /system-packages.txt /recipe/common/apt-install.sh ca-certificates ccache g++ git libaio-dev python3-dev

COPY torch-extras/build.sh /recipe/torch-extras/
ARG DEEPSPEED_OPS="cpu_adam fused_adam async_io" MAX_JOBS GIB_PER_JOB=5 CUDA_ARCHS="7.5 8.0 8.6 8.9 9.0 10.0 12.0"
RUN --mount=from=nightly-torch,source=/opt/venv,target=/opt/venv,rw \
    --mount=from=deepspeed,target=/src/deepspeed,rw \
    --mount=from=apex,target=/src/apex,rw \
    --mount=from=xformers,target=/src/xformers,rw \
    --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=nightly-share \
    /recipe/torch-extras/build.sh

FROM nightly-torch
RUN --mount=source=common,target=/recipe /recipe/apt-install.sh libaio-dev
RUN --mount=source=common,target=/recipe \
    --mount=from=builder,source=/wheels,target=/wheels \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    /recipe/pip-install.sh /wheels/*.whl
