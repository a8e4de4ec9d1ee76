import os

import torch  # noqa: F401  (as upstream, it builds against an installed torch)
from setuptools import Extension, setup

version = os.environ["BUILD_VERSION"]
extension = Extension("torchaudio._C", ["extension.cpp"], define_macros=[("NAME", "_C"), ("VERSION", version)])
# pip holds the nightly to be older than this, and would replace it.
requires = ["torch>=2.16.0"]
setup(name="torchaudio", version=version, packages=["torchaudio"], ext_modules=[extension], install_requires=requires)
