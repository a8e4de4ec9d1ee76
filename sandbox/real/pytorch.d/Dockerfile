# Named context: debian.
FROM debian AS unpack
RUN --mount=source=tools.sh,target=/tools.sh /tools.sh
ARG PACKAGE EDITS
RUN --mount=target=/recipe /recipe/source.sh "$PACKAGE" $EDITS

FROM scratch
COPY --from=unpack /source /
