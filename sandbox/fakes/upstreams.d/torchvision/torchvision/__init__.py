from types import SimpleNamespace

from torchvision import _C

__version__ = _C.version
extension = SimpleNamespace(_has_ops=lambda: True)
