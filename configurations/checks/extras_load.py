"""Every extra, a user's own too, loads its compiled code and lacks no library. Needs no GPU."""

import torch  # noqa: F401  (extensions expect its libraries to be loaded)
from common import extras, import_extra, require_libraries, run


def loads(extra):
    def case():
        import_extra(extra)

    case.__name__ = extra
    return case


def no_library_is_missing():
    require_libraries("torch", *extras())


run(*map(loads, extras()), no_library_is_missing)
