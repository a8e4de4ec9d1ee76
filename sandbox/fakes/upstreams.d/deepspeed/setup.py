import os
import runpy
from pathlib import Path

import torch  # noqa: F401  (as upstream, it builds against an installed torch)
from setuptools import Extension, setup

version = Path("version.txt").read_text().strip()
flags = runpy.run_path("op_builder/builder.py")["FLAGS"]
# As upstream: an op that cannot be built is skipped without an error.
ops = {"cpu_adam": int(os.environ.get("DS_BUILD_CPU_ADAM", 0)), "fused_adam": False}
record = f"installed_ops={ops}\naccelerator_name={os.environ['DS_ACCELERATOR']!r}\nflags={flags}\n"
Path("deepspeed/git_version_info_installed.py").write_text(record)

macros = [("NAME", "cpu_adam_op"), ("VERSION", version)]
extension = Extension("deepspeed.ops.cpu_adam_op", ["extension.cpp"], define_macros=macros, extra_compile_args=flags)
setup(
    name="deepspeed",
    version=version,
    packages=["deepspeed"],
    ext_modules=[extension] if ops["cpu_adam"] else [],
    install_requires=Path("requirements/requirements.txt").read_text().split(),
)
