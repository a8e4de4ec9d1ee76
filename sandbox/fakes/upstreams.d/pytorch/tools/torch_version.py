import os


def dynamic_metadata(field, settings):
    number = int(os.environ["PYTORCH_BUILD_NUMBER"])
    return os.environ["PYTORCH_BUILD_VERSION"] + (f".post{number}" if number > 1 else "")
