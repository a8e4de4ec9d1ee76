import threading
import time

import pytest

from nightly.support import stop
from nightly.support.stop import Once


def test_threads_share_one_piece_of_work():
    once, calls = Once(keep_errors=True), []

    def work():
        calls.append(threading.get_ident())
        time.sleep(0.05)
        return "done"

    assert stop.in_parallel(lambda n: (n, once("key", work)), range(20)) == [(n, "done") for n in range(20)]
    assert len(calls) == 1


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        stop.in_parallel(lambda n: 1 / n, [2, 1, 0])
