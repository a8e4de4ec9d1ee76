# Named context: debian.
FROM debian AS unpack
RUN --mount=target=/recipe /recipe/source.sh

FROM scratch
COPY --from=unpack /source /
