# Tags images although no GPU has run their checks. They are reported as untested. Give it after the others:
#     extends: [source, no-gpu]

vars:
  allow-untested: true
