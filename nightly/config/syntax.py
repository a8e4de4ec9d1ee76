"""Parses the expressions inside `${{ }}`, by GitHub Actions' grammar. No Python library that is kept up does this."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

MAX_EXPRESSION = 21_000  # as on GitHub

_TEMPLATE = re.compile(r"\$\{\{((?:'[^']*'|[^'])*?)\}\}|\$\{\{.*", re.DOTALL)
_TOKEN = re.compile(
    r"""\s*(?:
        (?P<string>'(?:[^']|'')*')
      | (?P<number>[-+]?(?:0x[0-9a-fA-F]{1,200}|[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?))(?![\w.])
      | (?P<word>[^\W\d][\w-]*)
      | (?P<property>\.[\w-]+)
      | (?P<sign>&&|\|\||[=!<>]=|[<>!()\[\],])
    )""",
    re.VERBOSE,
)
# A matrix key may hold signs that an expression may not, as in `matrix.c++`.
_LONE_MATRIX_NAME = re.compile(r"matrix(?:\.[^.'()\[\]|&!=<>]+)+")
_PRECEDENCE = (("||",), ("&&",), ("==", "!="), ("<", "<=", ">", ">="))
_KEYWORDS = {"true": True, "false": False, "null": None}
_CONDITIONS = ("contains", "startswith", "endswith")


@dataclass(frozen=True)
class Literal:
    """A string, number, boolean or null, written out."""

    value: str | float | bool | None


@dataclass(frozen=True)
class Name:
    """A name such as `matrix.cuda`. It is optional where it is tested or has a fallback, as in `matrix.abi || 1`."""

    steps: tuple[str, ...]
    optional: bool = False

    def __str__(self) -> str:
        return ".".join(self.steps)


@dataclass(frozen=True)
class Call:
    """A function or operator, and what it is applied to. Indexing is the operator `[]`."""

    function: str
    arguments: tuple["Expression", ...]


@dataclass(frozen=True)
class Invalid:
    """A `${{ }}` that cannot be parsed."""

    message: str


Expression = Literal | Name | Call


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> tuple[Expression | Invalid, ...]:
    """Splits a text into its parts, in order. What lies outside `${{ }}` becomes a Literal."""
    parts: list[Expression | Invalid] = []
    end = 0
    for found in _TEMPLATE.finditer(text):
        parts += [Literal(text[end : found.start()]), _expression(found[1])]
        end = found.end()
    return (*parts, Literal(text[end:]))


def within(expression: Expression | Invalid) -> Iterator[Expression | Invalid]:
    """Yields an expression and all those inside it, whether or not they would be evaluated."""
    waiting = [expression]
    while waiting:
        yield (current := waiting.pop())
        if isinstance(current, Call):
            waiting += reversed(current.arguments)


def _expression(text: str | None) -> Expression | Invalid:
    if text is None:
        return Invalid("a ${{ is never closed; add }}, or the closing ' of a string inside it")
    text = text.strip()
    if len(text) > MAX_EXPRESSION:
        return Invalid(f"an expression is longer than the limit of {MAX_EXPRESSION:,} characters")
    if _LONE_MATRIX_NAME.fullmatch(text):
        return Name(tuple(text.split(".")))
    try:
        return _mark_optional(_Parser(text).whole(), optional=False)
    except ValueError as error:
        return Invalid(f"in ${{{{ {text[:80]} }}}}: {error}")
    except RecursionError:
        return Invalid(f"the expression that starts with {text[:40]!r} is nested too deeply")


def _mark_optional(expression: Expression, optional: bool) -> Expression:
    if isinstance(expression, Call):
        tests = expression.function[0] in "|&!=<>" or expression.function.lower() in _CONDITIONS
        return Call(expression.function, tuple(_mark_optional(a, optional or tests) for a in expression.arguments))
    return Name(expression.steps, optional) if isinstance(expression, Name) else expression


class _Parser:
    """A recursive descent through one expression."""

    def __init__(self, text: str) -> None:
        self._rest = text

    def whole(self) -> Expression:
        expression = self._operators(0)
        if self._rest:
            raise self._unexpected("an operator")
        return expression

    def _take(self, kind: str, *among: str) -> str | None:
        """Moves past the next token and gives it, if it is of this kind."""
        token = _TOKEN.match(self._rest)
        if not token or not token[kind] or (among and token[kind] not in among):
            return None
        self._rest = self._rest[token.end() :]
        return token[kind]

    def _expect(self, sign: str) -> None:
        if not self._take("sign", sign):
            raise self._unexpected(f"`{sign}`")

    def _unexpected(self, wanted: str) -> ValueError:
        rest = self._rest.strip()
        if not rest:
            return ValueError(f"expected {wanted} at the end")
        hint = "; a string takes plain single quotes" if rest[0] in '"\u2018\u2019\u201c' else ""
        hint = "; there is no arithmetic, and format() joins text" if rest[0] in "+-*/%" else hint
        return ValueError(f"expected {wanted} at {rest[:20]!r}{hint}")

    def _operators(self, level: int) -> Expression:
        if level == len(_PRECEDENCE):
            return Call("!", (self._operators(level),)) if self._take("sign", "!") else self._indexed(self._value())
        left = self._operators(level + 1)
        while operator := self._take("sign", *_PRECEDENCE[level]):
            left = Call(operator, (left, self._operators(level + 1)))
        return left

    def _value(self) -> Expression:
        if string := self._take("string"):
            return Literal(string[1:-1].replace("''", "'"))
        if number := self._take("number"):
            return Literal(float.fromhex(number) if "x" in number else float(number))
        if self._take("sign", "("):
            inner = self._operators(0)
            self._expect(")")
            return inner
        if not (word := self._take("word")):
            raise self._unexpected("a name or a value")
        if not self._take("sign", "("):
            return Literal(_KEYWORDS[word]) if word in _KEYWORDS else Name((word.lower(),))
        arguments: list[Expression] = []
        while not self._take("sign", ")"):
            if arguments and not self._take("sign", ","):
                raise self._unexpected("`,` or `)`")
            arguments.append(self._operators(0))
        return Call(word, tuple(arguments))

    def _indexed(self, value: Expression) -> Expression:
        key: Expression
        while True:
            if dotted := self._take("property"):
                key = Literal(dotted[1:])
            elif self._take("sign", "["):
                key = self._operators(0)
                self._expect("]")
            else:
                return value
            if isinstance(value, Name) and isinstance(key, Literal) and isinstance(key.value, str | float):
                value = Name((*value.steps, key.value if isinstance(key.value, str) else f"{key.value:g}"))
            else:
                value = Call("[]", (value, key))
