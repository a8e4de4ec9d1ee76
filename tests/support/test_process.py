import os
import signal

import pytest

from nightly.support import process, stop
from nightly.support.errors import NightlyError


def test_capture():
    assert process.capture(["sh", "-c", r"printf 'a\377'; echo b >&2; exit 3"]) == (3, "a\ufffdb")
    assert process.capture(["sleep", "30"], timeout=0.1)[0] == 124
    with pytest.raises(NightlyError, match="not on PATH"):
        process.capture(["no-such-program"])


def test_a_signal_ends_a_running_process():
    pids = []

    def interrupt(chunk):
        pids.append(int(chunk))
        stop._received.append(signal.SIGTERM)

    with pytest.raises(stop.Interrupted):
        process.stream(["sh", "-c", "echo $$; exec sleep 30"], interrupt, timeout=20)
    assert stop.exit_code() == 143
    with pytest.raises(ProcessLookupError):
        os.kill(pids[0], 0)
