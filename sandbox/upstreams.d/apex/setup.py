import os

from setuptools import Extension, setup

# As upstream: Python only, unless asked.
wanted = [name for name, switch in (("apex_C", "CPP"), ("amp_C", "CUDA")) if os.getenv(f"APEX_{switch}_EXT") == "1"]
extensions = [Extension(name, ["extension.cpp"], define_macros=[("NAME", name), ("VERSION", "0.1")]) for name in wanted]
setup(name="apex", version="0.1", packages=["apex"], ext_modules=extensions)
