# nightly itself, with git, buildx and kubectl, and no Docker engine.
#     docker build --file kubernetes/Dockerfile --build-context package=URL-OR-FOLDER-OF-NIGHTLY --tag IMAGE .
# The main context is your project, which ends up in /srv/nightly.
ARG BASE=debian:trixie-slim

FROM $BASE AS tools
# hadolint ignore=DL3008
RUN apt-get update && \
    apt-get install --yes --no-install-recommends ca-certificates docker-buildx docker-cli git kubectl python3-venv && \
    rm -rf /var/lib/apt/lists/*
RUN --mount=from=package,target=/package,rw --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    python3 -m venv /opt/nightly && /opt/nightly/bin/pip install --no-cache-dir /package && \
    install --directory --owner 1000 /home/nightly && echo nightly:x:1000:0::/home/nightly:/bin/sh >>/etc/passwd

FROM tools
COPY --chown=1000 . /srv/nightly
ENV PATH=/opt/nightly/bin:$PATH NIGHTLY_STATE=/home/nightly/state
WORKDIR /srv/nightly
USER 1000
ENTRYPOINT ["nightly"]
