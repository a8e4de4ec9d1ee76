# A released torch from the package index, laid out as torch-extras expects.
# Named context: runtime (a base image).
# hadolint global ignore=DL3006

FROM runtime
ENV PATH=/opt/venv/bin:$PATH
# The wheel brings its own libraries, so it needs no system packages.
RUN --mount=source=common,target=/recipe /recipe/make-venv.sh && touch /opt/venv/system-packages.txt

ARG TORCH_VERSION OTHER_WHEELS
# hadolint ignore=DL3013,SC2086
RUN --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    SOURCE_DATE_EPOCH=315532800 pip install --no-cache-dir "torch==${TORCH_VERSION}" ${OTHER_WHEELS}
