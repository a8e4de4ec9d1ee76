# devel, common and source are named contexts.

FROM devel AS builder
COPY --from=common / /recipe/
COPY build.sh /

FROM builder AS compile-shard
ARG SHARD SHARDS SHARD_NIGHT
RUN --mount=from=source,target=/src,rw --mount=type=cache,id=ccache,target=/ccache /build.sh

FROM builder AS build
RUN --mount=from=source,target=/src,rw --mount=type=cache,id=ccache,target=/ccache /build.sh

FROM scratch
COPY --from=build /librocksdb.a /
