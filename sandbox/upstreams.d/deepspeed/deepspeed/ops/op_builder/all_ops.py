from types import SimpleNamespace

ALL_OPS = {"cpu_adam": SimpleNamespace(absolute_name=lambda: "deepspeed.ops.cpu_adam_op")}
