import os

from setuptools import Extension, setup

# As upstream: Python only, unless asked.
switches = {"apex_C": "APEX_CPP_EXT", "amp_C": "APEX_CUDA_EXT", "xentropy_cuda": "APEX_XENTROPY"}
wanted = [name for name, switch in switches.items() if os.getenv(switch) == "1"]
extensions = [Extension(name, ["extension.cpp"], define_macros=[("NAME", name), ("VERSION", "0.1")]) for name in wanted]
setup(name="apex", version="0.1", packages=["apex"], ext_modules=extensions)
