FROM base
RUN --mount=from=up,target=/src --mount=type=cache,id=objects,target=/cache cp /src/version.txt /cache
