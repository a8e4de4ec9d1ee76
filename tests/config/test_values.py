import subprocess
import sys


def test_a_number_of_days_that_no_calendar_has_is_a_usage_error():
    done = subprocess.run([sys.executable, "-m", "nightly", "prune", "--keep-days", "99999999999"], capture_output=True)
    assert (done.returncode, b"--keep-days" in done.stderr) == (2, True)
