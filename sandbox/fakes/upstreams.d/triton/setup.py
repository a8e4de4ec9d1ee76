import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

llvm = Path.home() / ".triton/llvm"
if not llvm.exists():
    print("downloading LLVM")
    llvm.write_text("LLVM")

from_git = "+git00000000" if Path(".git").exists() else ""
version = "3.9.0" + from_git + os.environ.get("TRITON_WHEEL_VERSION_SUFFIX", "")


class WithCMake(build_ext):
    def build_extension(self, extension: Extension) -> None:
        settings = [f"-DVERSION={version}", f"-DPYTHON_HEADERS={sysconfig.get_path('include')}"]
        subprocess.run(["cmake", "-G", "Ninja", "-B", "build/cmake", *settings], check=True)
        subprocess.run(["cmake", "--build", "build/cmake"], check=True)
        shutil.copy("build/cmake/libextension.so", self.get_ext_fullpath(extension.name))


setup(
    name="triton",
    version=version,
    package_dir={"": "python"},
    packages=["triton", "triton.backends"],
    ext_modules=[Extension("triton._C", [])],
    cmdclass={"build_ext": WithCMake},
)
