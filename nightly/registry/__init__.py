"""The OCI client, credentials, and the hosted registries' own APIs."""
