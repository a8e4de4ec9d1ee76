# Upstream's own wheels, laid out as torch-extras expects.
# Named contexts: runtime (a base image), and the wheel sources.
# hadolint global ignore=DL3006

# A named context replaces the stage of its name. A wheel without one is left out.
FROM scratch AS triton
FROM scratch AS torchvision
FROM scratch AS torchaudio

FROM runtime
ENV PATH=/opt/venv/bin:$PATH
# The wheels bring their own libraries, so they need no system packages.
RUN --mount=source=common,target=/recipe /recipe/make-venv.sh && touch /opt/venv/system-packages.txt

ARG OTHER_WHEELS
# hadolint ignore=DL3013,SC2086
RUN --mount=from=torch,target=/wheels/torch --mount=from=triton,target=/wheels/triton \
    --mount=from=torchvision,target=/wheels/torchvision --mount=from=torchaudio,target=/wheels/torchaudio \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    SOURCE_DATE_EPOCH=315532800 pip install --no-cache-dir /wheels/*/*.whl ${OTHER_WHEELS}
