import pytest

from nightly.config.model import Check
from nightly.support.process import capture


@pytest.mark.parametrize(("script", "code"), [("true | true", 126), ("echo 'a|b' # c|d", 0), ("false || true", 0)])
def test_a_pipeline_is_refused_where_no_shell_has_pipefail(tmp_path, script, code):
    (tmp_path / "sh").write_text('#!/bin/sh\n[ "$1" = -o ] && exit 2\nexec /bin/sh "$@"\n')
    (tmp_path / "sh").chmod(0o755)
    ended, said = capture(Check(run=script).command, 30, {"PATH": str(tmp_path)})
    assert (ended, "has pipefail" in said) == (code, bool(code))
