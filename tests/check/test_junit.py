from nightly.check import junit


def test_junit_in_an_encoding_that_the_parser_lacks_is_named(tmp_path):
    xml = '<?xml version="1.0" encoding="Shift_JIS"?><testsuite><testcase name="試験"/></testsuite>'
    (tmp_path / "r.xml").write_bytes(xml.encode("shift_jis"))
    assert "write it as UTF-8" in junit.read(tmp_path).problem
