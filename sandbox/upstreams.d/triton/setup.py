import os

from setuptools import Extension, setup

if os.environ.get("TRITON_BUILD_WITH_CCACHE") == "ON":
    os.environ["CC"] = os.environ["CXX"] = "ccache g++"

version = "3.9.0" + os.environ.get("TRITON_WHEEL_VERSION_SUFFIX", "")
extension = Extension("triton._C", ["extension.cpp"], define_macros=[("NAME", "_C"), ("VERSION", version)])
setup(name="triton", version=version, package_dir={"": "python"}, packages=["triton"], ext_modules=[extension])
