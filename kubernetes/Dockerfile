# nightly itself, with git, buildx and kubectl, and no Docker engine.
#     docker build --file kubernetes/Dockerfile --tag IMAGE .
# It installs the nightly that wrote this file. If NIGHTLY_ORIGIN below does not say where that is, or cannot be
# reached, add --build-context package=FOLDER-OF-NIGHTLY. The main context is your project, which ends up in /srv/nightly.
ARG BASE=debian:trixie-slim

FROM scratch AS package

FROM $BASE AS tools
# hadolint ignore=DL3008
RUN apt-get update && \
    apt-get install --yes --no-install-recommends ca-certificates docker-buildx docker-cli git kubectl python3-venv && \
    rm -rf /var/lib/apt/lists/*
ARG NIGHTLY_VERSION="0.3.0"
ARG NIGHTLY_ORIGIN=""
RUN --mount=from=package,target=/package,rw --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    if [ -n "$(ls /package)" ]; then NIGHTLY_ORIGIN=/package; fi && \
    : "${NIGHTLY_ORIGIN:?add --build-context package=FOLDER-OF-NIGHTLY}" && \
    python3 -m venv /opt/nightly && echo "nightly==$NIGHTLY_VERSION" >/opt/nightly/version.txt && \
    /opt/nightly/bin/pip install --no-cache-dir --constraint /opt/nightly/version.txt "$NIGHTLY_ORIGIN" && \
    install --directory --owner 1000 /home/nightly && echo nightly:x:1000:0::/home/nightly:/bin/sh >>/etc/passwd

FROM tools
COPY --chown=1000 . /srv/nightly
ENV PATH=/opt/nightly/bin:$PATH NIGHTLY_STATE=/home/nightly/state
WORKDIR /srv/nightly
USER 1000
ENTRYPOINT ["nightly"]
