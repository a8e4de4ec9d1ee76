# Read where a project has no nightly.yml of its own. With the path, a copy of this folder uses its own files.
extends: ./source.yml
