import os
from pathlib import Path

from setuptools import Extension, setup

if os.environ.get("TRITON_BUILD_WITH_CCACHE") == "ON":
    os.environ["CC"] = os.environ["CXX"] = "ccache g++"

llvm = Path.home() / ".triton/llvm"
if not llvm.exists():
    print("downloading LLVM")
    llvm.write_text("LLVM")

from_git = "+git00000000" if Path(".git").exists() else ""
version = "3.9.0" + from_git + os.environ.get("TRITON_WHEEL_VERSION_SUFFIX", "")
extension = Extension("triton._C", ["extension.cpp"], define_macros=[("NAME", "_C"), ("VERSION", version)])
packages = ["triton", "triton.backends"]
setup(name="triton", version=version, package_dir={"": "python"}, packages=packages, ext_modules=[extension])
