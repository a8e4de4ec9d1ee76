# torch, torchvision and torchaudio, compiled in one base and installed with triton in another.
# Named contexts: devel and runtime (base images of one OS), pytorch, torchvision and torchaudio (the sources),
# and nightly-triton (an image with the wheel).
# hadolint global ignore=DL3006,DL3022

FROM devel AS builder
ENV PATH=/opt/venv/bin:$PATH
COPY common /recipe/common
RUN /recipe/common/make-venv.sh ccache git libjpeg-dev libopenblas-dev libpng-dev

COPY torch /recipe/torch
ARG FEATURES="cuda cudnn nccl lapack"
RUN --mount=from=pytorch,source=pyproject.toml,target=/src/pyproject.toml \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    /recipe/torch/install-tools.sh

ARG TORCH_COMMIT MAX_JOBS GIB_PER_JOB=5 CUDA_ARCHS="7.5 8.0 8.6 8.9 9.0 10.0 12.0"
RUN --mount=from=pytorch,target=/src/pytorch,rw \
    --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=nightly-share \
    /recipe/torch/build-torch.sh

ARG VISION_COMMIT AUDIO_COMMIT
RUN --mount=from=torchvision,target=/src/torchvision,rw \
    --mount=from=torchaudio,target=/src/torchaudio,rw \
    --mount=type=cache,id=ccache,target=/ccache \
    --mount=type=secret,id=ccache-remote --mount=type=secret,id=nightly-share \
    /recipe/torch/build-domains.sh

FROM runtime
ENV PATH=/opt/venv/bin:$PATH
RUN --mount=source=common,target=/recipe /recipe/make-venv.sh

# The list seldom changes, so users keep the layer of CUDA libraries from night to night.
COPY --from=builder /system-packages.txt /opt/venv/
RUN --mount=source=common,target=/recipe xargs -a /opt/venv/system-packages.txt /recipe/apt-install.sh

RUN --mount=source=common,target=/recipe \
    --mount=from=builder,source=/wheels,target=/wheels/torch \
    --mount=from=nightly-triton,source=/wheels,target=/wheels/triton \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    /recipe/pip-install.sh /wheels/*/*.whl
