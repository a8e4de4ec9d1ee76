# Three images: the targets torch-wheel and domain-wheels compile in the devel base, and the last stage installs their
# wheels and triton's in the runtime base, which must be of the same OS.
# hadolint global ignore=DL3006,DL3022,SC2086

# A named context replaces the stage of its name. An image of torch alone leaves these two empty.
FROM scratch AS nightly-triton
FROM scratch AS nightly-domain-wheels

FROM devel AS toolchain
ENV PATH=/opt/venv/bin:$PATH
COPY common /recipe/common
RUN /recipe/common/make-venv.sh ccache git libjpeg-dev libopenblas-openmp-dev libpng-dev libwebp-dev && \
    /recipe/common/mend-nvcc.sh
# CMake 4 refuses the oldest submodules. torchvision and torchaudio build with setuptools.
RUN --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    /recipe/common/pip-install.sh build 'cmake>=3.31,<4' ninja 'setuptools>=77'
COPY torch /recipe/torch
ARG FEATURES="cuda cudnn nccl lapack" ACCEPT_NVCC_BUG

# Named context: pytorch. What a compile step installs goes to a mount, and so stays out of the layer cache.
FROM toolchain AS torch-libraries
ARG TORCH_PACKAGES NCCL_WANTED
RUN /recipe/torch/install-libraries.sh $TORCH_PACKAGES
ARG TORCH_COMMIT TORCH_ENV MAX_JOBS GIB_PER_JOB=2 CUDA_ARCHS="7.5 8.0 8.6 8.9 9.0a 10.0 12.0"

FROM torch-libraries AS torch-build
RUN --mount=from=pytorch,target=/src/pytorch,rw \
    --mount=from=toolchain,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-limits \
    --mount=type=secret,id=nightly-max-size-ccache \
    env --split-string "$TORCH_ENV" /recipe/torch/build-torch.sh

# The same, but only for one part of the objects, which stay in the cache.
FROM torch-libraries AS compile-shard
ARG SHARD SHARDS SHARD_NIGHT
RUN --mount=from=pytorch,target=/src/pytorch,rw \
    --mount=from=toolchain,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-limits \
    --mount=type=secret,id=nightly-max-size-ccache \
    env --split-string "$TORCH_ENV" /recipe/torch/build-torch.sh

FROM scratch AS torch-wheel
COPY --from=torch-build /wheels /wheels
COPY --from=torch-build /packages /packages

# Named contexts: torchvision, torchaudio and nightly-torch-wheel.
FROM toolchain AS domains-build
COPY --from=nightly-torch-wheel /packages/linked.txt /
ARG DOMAIN_PACKAGES
RUN xargs -a /linked.txt /recipe/common/apt-install.sh --or-newer && /recipe/common/apt-install.sh $DOMAIN_PACKAGES
ARG VISION_COMMIT VISION_ENV VISION_PINS AUDIO_COMMIT AUDIO_ENV AUDIO_PINS
ARG MAX_JOBS GIB_PER_JOB=5 CUDA_ARCHS="7.5 8.0 8.6 8.9 9.0a 10.0 12.0"
RUN --mount=from=torchvision,target=/src/torchvision,rw \
    --mount=from=torchaudio,target=/src/torchaudio,rw \
    --mount=from=nightly-torch-wheel,target=/torch \
    --mount=from=toolchain,source=/opt/venv,target=/opt/venv,rw \
    --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=sccache --mount=type=secret,id=aws-credentials \
    --mount=type=secret,id=nightly-share --mount=type=secret,id=nightly-limits \
    --mount=type=secret,id=nightly-max-size-ccache \
    /recipe/torch/build-domains.sh

FROM scratch AS domain-wheels
COPY --from=domains-build /wheels /wheels
COPY --from=domains-build /packages /packages

# Named contexts: nightly-triton, nightly-torch-wheel and nightly-domain-wheels.
FROM runtime AS tools
ENV PATH=/opt/venv/bin:$PATH
ARG SYSTEM_TOOLS PYTHON_TOOLS
RUN --mount=source=common,target=/recipe --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    /recipe/make-venv.sh $SYSTEM_TOOLS && /recipe/pip-install.sh $PYTHON_TOOLS

FROM tools AS lists
ARG NVCC=false
RUN --mount=target=/recipe \
    --mount=from=nightly-triton,target=/images/triton \
    --mount=from=nightly-torch-wheel,target=/images/torch \
    --mount=from=nightly-domain-wheels,target=/images/domains \
    /recipe/torch/list-dependencies.sh

# Layers go from the seldom changed to the nightly changed. The first two depend on the lists' text and not on the
# wheels, so BuildKit takes them from the layer cache, and those who pull the image already have them.
FROM tools
COPY --from=lists /system-packages.txt /opt/venv/
RUN --mount=source=common,target=/recipe xargs -a /opt/venv/system-packages.txt /recipe/apt-install.sh --or-newer
COPY --from=lists /requirements.txt /opt/venv/
RUN --mount=source=common,target=/recipe --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    /recipe/pip-install.sh /opt/venv/requirements.txt
RUN --mount=source=common,target=/recipe --mount=from=nightly-triton,target=/triton \
    /recipe/install-wheels.sh /triton
RUN --mount=source=common,target=/recipe --mount=from=nightly-torch-wheel,target=/torch \
    /recipe/install-wheels.sh /torch
RUN --mount=source=common,target=/recipe --mount=from=nightly-domain-wheels,target=/domains \
    /recipe/install-wheels.sh /domains
# For extensions that users compile on top of the image, where there is no GPU to ask.
ARG CUDA_ARCHS
ENV TORCH_CUDA_ARCH_LIST=$CUDA_ARCHS
