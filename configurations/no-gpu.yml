# Tags images although no GPU has run their checks. They are reported as untested. Give it after the others:
#     nightly build -c configurations/nightly.yml -c configurations/no-gpu.yml

vars:
  allow-untested: true
