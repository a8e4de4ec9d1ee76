# Builds docker/Dockerfile each night.

# Without a registry, the images go to your Docker engine.
# registry: ghcr.io/acme/ml

# sources:
#   lib: {git: "https://github.com/acme/lib"}

images:
  app:
    context: docker
    # sources: [lib] # the Dockerfile takes it with COPY --from=lib
    # checks:
    #   import: {run: python3 -c 'import lib'}
    tags: ["${{ date }}"]
    moving-tags: [latest]
