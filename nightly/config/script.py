"""Turns a check's script into a command that fails at the first failing line, as GitHub Actions' `run:` does."""

import re

_HEREDOC = re.compile(r"""<<-?\s*['"]?(\w+)['"]?([^\n]*)\n.*?^\t*\1$""", re.DOTALL | re.MULTILINE)
_ENDS_IN_SUCCESS = re.compile(r"[^\n]*;[ \t]*(?:true|:|exit 0);?")
_INERT = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*""", re.DOTALL)


def shell_command(script: str) -> list[str]:
    """Gives the command that runs a script.

    A pass is remembered under its command. So `-e` is left out where it cannot change the verdict, and the passes
    that were stored for such a script without it still count. It is also left out of a single line that ends in
    `; true`, which says outright that the commands before may fail.
    """
    if _ENDS_IN_SUCCESS.fullmatch(script.strip()):
        return ["sh", "-c", script]
    return ["sh", "-ec" if _could_pass_over_a_failure(script) else "-c", script]


def _could_pass_over_a_failure(script: str) -> bool:
    """In doubt, the answer is yes."""
    code = _HEREDOC.sub(r"\2", script)
    if "$(" not in code and "`" not in code:  # these can hold commands inside double quotes
        code = _INERT.sub(lambda found: "" if found[0].startswith("#") else "_", code)
    code = re.sub(r"(&&|\|)\s+", r"\1", code).strip("; \t\n")
    if re.match(r"set +-[a-z]*e", code):
        return False
    last = re.split(r"&&|\|\|", code)[-1]
    return bool(re.search(r"[;\n]", code) or re.search(r"(?:^|[|(`])\s*(?:eval|source|\.)\s", last))
