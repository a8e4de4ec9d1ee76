# Extensions of torch, on an image that has torch in /opt/venv. Each compiles in a stage of its own, so that a change
# to one leaves the others' layers cached.
# Named contexts: nightly-torch, devel (a base image of the same OS and CUDA), and the sources of the wanted extras.
# hadolint global ignore=DL3006,DL3022

FROM devel AS extras-builder
ENV PATH=/opt/venv/bin:$PATH
COPY common /recipe/common
COPY --from=nightly-torch /opt/venv/system-packages.txt /
RUN /recipe/common/make-venv.sh ccache git libaio-dev && /recipe/common/mend-nvcc.sh && mkdir /wheels && \
    xargs -a /system-packages.txt /recipe/common/apt-install.sh --or-newer && \
    if dpkg --status libnccl2 >/dev/null 2>&1; then /recipe/common/install-nccl.sh; fi
COPY torch-extras/build.sh torch-extras/mark_wheel.py /recipe/torch-extras/
ARG ACCEPT_NVCC_BUG MAX_JOBS GIB_PER_JOB=5 CUDA_ARCHS="7.5 8.0 8.6 8.9 9.0a 10.0 12.0"

# nightly repeats this stage, and the two COPY lines below, for each of the image's sources.
FROM extras-builder AS each-source-wheel
# Each has arguments of its own, such as DEEPSPEED_OPS and APEX_EXTENSIONS, so that a change to one compiles no other.
ARG EACH_SOURCE_COMMIT EACH_SOURCE_ENV EACH_SOURCE_OPS EACH_SOURCE_EXTENSIONS
RUN --mount=from=each-source,target=/src/each-source,rw --mount=from=nightly-torch,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache --mount=type=cache,id=slots,target=/slots \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-limits \
    --mount=type=secret,id=nightly-max-size-ccache \
    env --split-string "$EACH_SOURCE_ENV" /recipe/torch-extras/build.sh each-source "$EACH_SOURCE_COMMIT"

FROM scratch AS extras-wheels
COPY --from=each-source-wheel /wheels /

FROM nightly-torch
RUN --mount=target=/recipe --mount=from=extras-wheels,target=/built \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    /recipe/torch-extras/install.sh
# For `nightly export`.
COPY --from=each-source-wheel /marked /wheels
