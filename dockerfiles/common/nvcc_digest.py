"""Usage: nvcc_digest.py --passes|--steps NVCC ARGUMENT...

Prints a hash of what ccache cannot see of a compile, and fails without a word if the command compiles nothing.

ccache preprocesses a file once. nvcc does so for the host and for each architecture, and each pass may take other
branches and include other headers. So this asks nvcc for its steps, and hashes the output of every pass and the text
of the other steps. With --steps it runs no pass, and hashes their commands.
"""

import hashlib
import os
import re
import subprocess
import sys

# nvcc's own variables, such as where its helpers are.
SETTING = re.compile(r"(\w+)=(.*)")
PREPROCESSING = re.compile(r'(.* -E .*) -o "[^"]*\.i+"\s*')
TEMPORARY_FILE = re.compile(r'[^\s"=]*tmpxft_[0-9a-f]+_[0-9a-f]+')
# The preprocessor's output already shows what these did, and cells differ in them.
SEARCH_PATH = re.compile(r'"-I[^"]*"|-I"[^"]*"|"?-isystem"? "[^"]*"')


def output_of(command, env):
    return subprocess.run(command, shell=True, env=env, capture_output=True, check=True).stdout


def digest_of(command, runs_passes):
    listing = subprocess.run([*command, "--dryrun"], capture_output=True, check=True).stderr
    env = dict(os.environ)
    digest = hashlib.sha256()
    passes = 0
    for step in re.findall(r"(?m)^#\$ (.*)", os.fsdecode(listing)):
        setting = SETTING.fullmatch(step)
        preprocessing = PREPROCESSING.fullmatch(step)
        if setting:
            env[setting[1]] = setting[2]
        elif preprocessing:
            text = TEMPORARY_FILE.sub("", preprocessing[1])
            digest.update(output_of(preprocessing[1], env) if runs_passes else os.fsencode(text))
            passes += 1
        else:
            # Flags from NVCC_APPEND_FLAGS and the like show only here.
            step = TEMPORARY_FILE.sub("", step)
            digest.update(os.fsencode(" ".join(SEARCH_PATH.sub("", step).split())))
    if not passes:
        sys.exit(1)
    # cicc comes in another package than nvcc, and tells no version. Reading its 70 MB for each file would be slow.
    # Debian's nvcc sets no CICC_PATH, and finds it on the PATH.
    tools = '"$(command -v "${CICC_PATH:+$CICC_PATH/}cicc")" "$NVVMIR_LIBRARY_DIR"/*'
    digest.update(output_of(f"ptxas --version && stat --dereference --format %s {tools}", env))
    return digest.hexdigest()


if __name__ == "__main__":
    try:
        print(digest_of(sys.argv[2:], runs_passes=sys.argv[1] == "--passes"))
    except subprocess.CalledProcessError as error:
        sys.exit(f"nvcc_digest.py could not run its steps: {os.fsdecode(error.stderr).strip()}")
