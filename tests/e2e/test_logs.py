from tests.helpers.lab import wait_until
from tests.helpers.views import MARKUP


def test_logs(morning):
    whole = morning.run("logs", "v-2", "--night", "26010105").stdout
    assert "compiling" in whole and "==> app works: passed <==\n" in whole and "all is well" in whole
    step = morning.run("logs", "v-2", "--failed-step").stdout
    assert MARKUP in step and "load build definition" not in step
    assert "v-2" in morning.run("logs", "v-22", code=2).stderr


def test_logs_follow_a_running_build_here_and_from_elsewhere(lab):
    lab.cells(1, 2)
    del lab.app["args"]  # so they share the build, and only one of them has its log
    lab.up.commit({"build.sh": "echo early; sleep 6; echo late\n"})
    night = lab.start("build")
    wait_until(lambda: any("early" in log.read_text() for log in lab.folder.glob(".nightly/logs/*/*/*.log")))
    followers = [lab.start("logs", "--follow", *more) for more in (["v-1"], ["v-2"], ["v-1", "--state", "elsewhere"])]
    for follower in followers:
        out, err = follower.communicate()
        assert (follower.returncode, out.count(" early\n"), out.count(" late\n")) == (0, 1, 1), out + err
    assert night.wait() == 0
