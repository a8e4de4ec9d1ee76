"""Text and files as other programs really write them."""

import json
import subprocess
import sys
from types import SimpleNamespace

from nightly.check import junit
from nightly.config.model import Webhook
from nightly.notify import webhooks
from nightly.plan.tree import Ignore
from nightly.support.text import printable
from sandbox import httpd


def test_junit_in_an_encoding_that_the_parser_lacks_is_named(tmp_path):
    xml = '<?xml version="1.0" encoding="Shift_JIS"?><testsuite><testcase name="試験"/></testsuite>'
    (tmp_path / "r.xml").write_bytes(xml.encode("shift_jis"))
    assert "write it as UTF-8" in junit.read(tmp_path).problem


def test_control_characters_are_shown_as_text():
    assert printable("\x1b]0;title\x07 \u202egnp.exe \x1b[31mred") == r"\x1b]0;title\x07 \u202egnp.exe red"


def test_an_exception_elsewhere_does_not_open_a_hidden_folder():
    assert not Ignore("dbdata\n*.md\n!README.md\n").may_let_through("dbdata")
    assert Ignore("dbdata\n!dbdata/keep\n").may_let_through("dbdata")
    assert Ignore("dbdata\n!**/*.md\n").may_let_through("dbdata")


def test_a_message_for_discord_is_cut_to_its_limit():
    posts = []
    events = [SimpleNamespace(cell=f"v-{n}", text=f"{n} <\x07🔥" * 20, as_json=dict, details={}) for n in range(50)]
    with httpd.serve(lambda request: posts.append(json.loads(request.body)) or httpd.Answer()) as host:
        webhooks._post(Webhook(url=f"http://{host}/api/webhooks/1/token/slack", format="slack"), "26010105", events)
    assert 3900 < len(posts[0]["text"].encode("utf-16-le")) <= 4000
    assert "\x07" not in posts[0]["text"]


def test_a_number_of_days_that_no_calendar_has_is_a_usage_error():
    done = subprocess.run([sys.executable, "-m", "nightly", "prune", "--keep-days", "99999999999"], capture_output=True)
    assert (done.returncode, b"--keep-days" in done.stderr) == (2, True)
