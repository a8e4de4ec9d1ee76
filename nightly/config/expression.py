"""Parses and evaluates the expressions inside `${{ }}`, by GitHub Actions' rules. Nothing is run as code."""

import functools
import json
import math
import operator
import re
import typing
from collections.abc import Callable, Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from nightly.config.matrix import find_key
from nightly.config.yamlfile import Unquoted
from nightly.support.errors import unknown

MAX_EXPRESSION = 21_000  # as on GitHub
MAX_LENGTH = 1 << 16
TOO_LONG = f"expands past the limit of {MAX_LENGTH:,} characters"

_TEMPLATE = re.compile(r"\$\{\{((?:'[^']*'|[^'])*?)\}\}|\$\{\{.*", re.DOTALL)
_TOKEN = re.compile(
    r"""\s*(?:
        (?P<string>'(?:[^']|'')*')
      | (?P<number>(?:[-+0-9]|\.(?=[0-9]))[^\s()\[\],!<>=&|]*)
      | (?P<word>[^\W\d][\w-]*)
      | (?P<sign>&&|\|\||[=!<>]=|[<>!()\[\],*])
    )""",
    re.VERBOSE,
)
_PROPERTY = re.compile(r"\s*\.\s*([\w-]+|\*)")
_PRECEDENCE = (("||",), ("&&",), ("==", "!="), ("<", "<=", ">", ">="))
_DECIMAL = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_KEYWORDS = {"true": True, "false": False, "null": None, "NaN": math.nan, "Infinity": math.inf}
# A name under one of these may be missing.
_TESTS = ("||", "&&", "!", "==", "!=", "<", "<=", ">", ">=", "contains", "startswith", "endswith")
NIGHTS_TIME = "time of the night"  # a name that no expression can spell


class Literal(NamedTuple):
    """A string, number, boolean or null, written out."""

    value: str | float | bool | None


class Name(NamedTuple):
    """A name such as `matrix.cuda`. It is optional where it is tested or has a fallback, as in `matrix.abi || 1`."""

    steps: tuple[str, ...]
    optional: bool = False

    def __str__(self) -> str:
        return ".".join(self.steps)


class Call(NamedTuple):
    """A function or operator, and what it is applied to. Indexing is the operator `[]`, and a filter `*`."""

    function: str
    arguments: tuple["Expression", ...]


class Invalid(NamedTuple):
    """A `${{ }}` that cannot be parsed."""

    message: str


class Filtered(list[Any]):
    """What a `*` gives. Whatever follows it applies to each item."""


Expression = Literal | Name | Call
Value = Any  # None, a bool, a float, a str, or a list or dict of these


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> tuple[Expression | Invalid, ...]:
    """Splits a text into its parts, in order. What lies outside `${{ }}` becomes a Literal."""
    parts: list[Expression | Invalid] = []
    end = 0
    for found in _TEMPLATE.finditer(text):
        parts += [Literal(text[end : found.start()]), _expression(found[1])]
        end = found.end()
    return (*parts, Literal(text[end:]))


def every_part(text: str) -> Iterator[Expression | Invalid]:
    """Yields a text's expressions and all those inside them, whether or not they would be evaluated."""
    waiting = list(reversed(parse(text)))
    while waiting:
        current = waiting.pop()
        yield current
        if isinstance(current, Call):
            waiting += reversed(current.arguments)


def _expression(text: str | None) -> Expression | Invalid:
    if text is None:
        return Invalid("a ${{ is never closed; add }}, or the closing ' of a string inside it")
    text = text.strip()
    if len(text) > MAX_EXPRESSION:
        return Invalid(f"an expression is longer than the limit of {MAX_EXPRESSION:,} characters")
    try:
        return _mark_optional(_Parser(text).whole(), optional=False)
    except ValueError as error:
        return Invalid(f"in ${{{{ {text[:80]} }}}}: {error}")
    except RecursionError:
        return Invalid(f"the expression that starts with {text[:40]!r} is nested too deeply")


def _mark_optional(expression: Expression, *, optional: bool) -> Expression:
    if isinstance(expression, Call):
        optional = optional or expression.function.lower() in _TESTS
        arguments = [_mark_optional(argument, optional=optional) for argument in expression.arguments]
        return Call(expression.function, tuple(arguments))
    return Name(expression.steps, optional) if isinstance(expression, Name) else expression


class _Parser:
    """A recursive descent through one expression."""

    def __init__(self, text: str) -> None:
        self._text = self._rest = text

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
        problem = f"expected {wanted} at {rest[:20]!r}"
        if rest[0] in '"\u2018\u2019\u201c':
            return ValueError(f"{problem}; a string takes plain single quotes")
        mends = ["there is no arithmetic, and format() joins text"] if rest[0] in "+-*/%" else []
        if self._text.lower().startswith("matrix."):
            mends.append("a key with a sign or a space in it goes in quotes, as in matrix['c++']")
        return ValueError("; ".join([problem, *mends]))

    def _operators(self, level: int) -> Expression:
        if level == len(_PRECEDENCE):
            if self._take("sign", "!"):
                return Call("!", (self._operators(level),))
            return self._indexed(self._value())
        left = self._operators(level + 1)
        while operator := self._take("sign", *_PRECEDENCE[level]):
            left = Call(operator, (left, self._operators(level + 1)))
        return left

    def _value(self) -> Expression:
        if string := self._take("string"):
            return Literal(string[1:-1].replace("''", "'"))
        if number := self._take("number"):
            if math.isnan(value := _number(number)):
                self._rest = number + self._rest
                raise self._unexpected("a name or a value")
            return Literal(value)
        if self._take("sign", "("):
            inner = self._operators(0)
            self._expect(")")
            return inner
        word = self._take("word")
        if not word:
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
        while key := self._key():
            if key == "*":
                value = Call("*", (value,))
            elif isinstance(value, Name) and isinstance(key, Literal) and isinstance(key.value, str | float):
                # A key that is written out becomes part of the name, so that its spelling can be checked.
                value = Name((*value.steps, as_text(key.value)))
            else:
                value = Call("[]", (value, key))
        return value

    def _key(self) -> "Expression | typing.Literal['*'] | None":
        """Moves past a `.key` or a `[key]`, if one comes next."""
        if dotted := _PROPERTY.match(self._rest):
            self._rest = self._rest[dotted.end() :]
            return "*" if dotted[1] == "*" else Literal(dotted[1])
        if not self._take("sign", "["):
            return None
        key: Expression | typing.Literal["*"] = "*" if self._take("sign", "*") else self._operators(0)
        self._expect("]")
        return key


def evaluate(expression: Expression, look_up: Callable[[Name], Value]) -> Value:
    """Gives the expression's value. A ValueError says what is wrong with it."""
    if isinstance(expression, Literal):
        return expression.value
    if isinstance(expression, Name):
        return look_up(expression)
    if expression.function in ("&&", "||"):
        left = evaluate(expression.arguments[0], look_up)
        is_decided = _truthy(left) == (expression.function == "||")
        return left if is_decided else evaluate(expression.arguments[1], look_up)
    if expression.function.lower() == "case":
        function_of(expression)
        return _case(expression.arguments, look_up)
    values = [evaluate(argument, look_up) for argument in expression.arguments]
    if expression.function.lower() == "strftime":
        values.insert(0, look_up(Name((NIGHTS_TIME,))))
    apply = _OPERATORS.get(expression.function) or function_of(expression).apply
    return apply(*values)


def as_text(value: Value) -> str:
    """Writes a value out. Null is empty text, and a list or mapping is an error."""
    if isinstance(value, dict | list):
        raise ValueError("this gives several values; name one of them, or join() them")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return _number_text(round(value, 15))
    return "" if value is None else str(value)


def _number_text(value: float) -> str:
    """As JavaScript writes a number."""
    if not math.isfinite(value):
        return json.dumps(value)
    if value and not 1e-6 <= abs(value) < 1e21:
        return re.sub(r"(?<=e[-+])0", "", repr(value))
    return f"{Decimal(repr(value + 0)).normalize():f}"  # adding 0 turns -0 into 0


def _inner_text(value: Value) -> str:
    """A value as a function takes it for text."""
    if isinstance(value, dict):
        return "Object"
    return "Array" if isinstance(value, list) else as_text(value)


def _upper(text: str) -> str:
    return "\u0131".join(part.upper() for part in text.split("\u0131"))  # GitHub keeps the dotless i apart from I


def _typed(value: Value) -> Value:
    """The boolean or number that GitHub would read where a matrix has no quotes; any other value as it is."""
    if not isinstance(value, Unquoted):
        return value
    if value in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return value[0] in "tT"
    number = _number(value)
    return number if math.isfinite(number) and not value.lower().startswith("0b") else value


def _number(value: Value) -> float:
    if not isinstance(value, str):
        return math.nan if isinstance(value, dict | list) else float(value or 0)
    text = value.strip() or "0"
    if re.fullmatch(r"0x[0-9a-f]{1,200}|0o[0-7]{1,300}|0b[01]{1,900}", text, re.IGNORECASE):
        return float(int(text, 0))
    return float(text) if _DECIMAL.fullmatch(text) or re.fullmatch("[-+]?Infinity", text) else math.nan


def _truthy(value: Value) -> bool:
    value = _typed(value)
    return isinstance(value, dict | list) or (bool(value) and not (isinstance(value, float) and math.isnan(value)))


def _comparable(left: Value, right: Value) -> tuple[Any, Any]:
    """Two strings compare ignoring case. Any other pair compares as numbers."""
    left, right = _typed(left), _typed(right)
    if isinstance(left, str) and isinstance(right, str):
        return _upper(left), _upper(right)
    return _number(left), _number(right)


def _equal(left: Value, right: Value) -> bool:
    if isinstance(left, dict | list):
        return left is right
    if all(isinstance(side, str) and "." in side for side in (left, right)):  # versions, though 3.10 is 3.1 as a number
        return _upper(left) == _upper(right)
    return bool(operator.eq(*_comparable(left, right)))


def _in_order(test: Callable[[Any, Any], bool], left: Value, right: Value) -> bool:
    if isinstance(left, dict | list) and left is right:  # which is equal to itself, and otherwise no number
        return test(0, 0)
    return test(*_comparable(left, right))


def _index(holder: Value, key: Value) -> Value:
    if isinstance(holder, Filtered):
        return Filtered(found for each in holder for found in _item(each, key))
    return next(iter(_item(holder, key)), None)


def _filter(holder: Value) -> Filtered:
    holders = holder if isinstance(holder, Filtered) else [holder]
    return Filtered(found for each in holders for found in _items(each))


def _item(holder: Value, key: Value) -> list[Value]:
    """The one value at that key or index, or none."""
    if isinstance(holder, list) and 0 <= (index := _number(key)) < len(holder):
        return [holder[int(index)]]
    if isinstance(holder, dict) and not isinstance(key, dict | list):
        found = find_key(holder, as_text(key))
        return [] if found is None else [holder[found]]
    return []


def _items(holder: Value) -> list[Value]:
    if isinstance(holder, dict):
        return list(holder.values())
    return holder if isinstance(holder, list) else []


def _case(arguments: tuple[Expression, ...], look_up: Callable[[Name], Value]) -> Value:
    for test, result in zip(arguments[:-1:2], arguments[1::2], strict=True):
        verdict = _typed(evaluate(test, look_up))
        if not isinstance(verdict, bool):
            raise ValueError("each test of case() must be true or false; compare with == or !=")
        if verdict:
            return evaluate(result, look_up)
    return evaluate(arguments[-1], look_up)


def _text_test(test: Callable[[str, str], bool], text: Value, part: Value) -> bool:
    if isinstance(text, dict | list) or isinstance(part, dict | list):
        return False
    return test(_upper(as_text(text)), _upper(as_text(part)))


def _contains(holder: Value, item: Value) -> bool:
    if isinstance(holder, list):
        return any(_equal(item, entry) for entry in holder)
    return _text_test(str.__contains__, holder, item)


def _joined(pieces: list[str], separator: str = "") -> str:
    if sum(map(len, pieces)) + len(separator) * (len(pieces) - 1) > MAX_LENGTH:
        raise ValueError(TOO_LONG)
    return separator.join(pieces)


def _format(pattern: Value, *values: Value) -> str:
    text = _inner_text(pattern)
    pieces = []
    for piece in re.findall(r"\{\{|\}\}|\{[0-9]+\}|[{}]|[^{}]+", text):
        if piece in ("{", "}"):
            raise ValueError(f"format() cannot read {text[:80]!r}; write {{0}} for a value, and double any other brace")
        if piece in ("{{", "}}"):
            piece = piece[0]
        elif piece.startswith("{"):
            if int(piece[1:-1]) >= len(values):
                raise ValueError(f"format() has no value for {piece} in {text[:80]!r}; the first is {{0}}")
            piece = _inner_text(values[int(piece[1:-1])])
        pieces.append(piece)
    return _joined(pieces)


def _replace(text: Value, old: Value, new: Value) -> str:
    if not as_text(old):
        raise ValueError("replace() cannot look for empty text")
    return _joined(as_text(text).split(as_text(old)), as_text(new))


def _join(items: Value, separator: Value = ",") -> str:
    if not isinstance(items, list):
        return "" if isinstance(items, dict) else as_text(items)
    return _joined(list(map(_inner_text, items)), "," if isinstance(separator, dict | list) else as_text(separator))


def _to_json(value: Value, indent: str = "") -> str:
    value, inner = _typed(value), f"{indent}  "
    if isinstance(value, float):
        return _number_text(value) if math.isfinite(value) else "null"
    if not (value and isinstance(value, dict | list)):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return "[\n" + _joined([inner + _to_json(item, inner) for item in value], ",\n") + f"\n{indent}]"
    entries = [f"{inner}{json.dumps(key, ensure_ascii=False)}: {_to_json(item, inner)}" for key, item in value.items()]
    return "{\n" + _joined(entries, ",\n") + f"\n{indent}}}"


def _strftime(time: datetime, pattern: Value) -> str:
    # The others depend on the machine, and so would give another tag on another one.
    for code in re.findall("%.?", as_text(pattern)):
        if code not in (f"%{letter}" for letter in "YymdHMSjGVuabB%"):
            raise ValueError(f"strftime() does not know {code}; use %Y %y %m %d %H %M %S %j %G %V %u %a %b %B or %%")
    return time.strftime(as_text(pattern))


def _not_json(word: str) -> Value:
    raise ValueError(f"fromJSON() cannot read {word}")


def _from_json(text: Value) -> Value:
    try:
        return json.loads(as_text(text), parse_int=float, parse_constant=_not_json)
    except json.JSONDecodeError as error:
        raise ValueError(f"fromJSON() cannot read {as_text(text)[:80]!r}: {error.msg}") from None


class Function(NamedTuple):
    """A function of the expression language, and how many values it takes."""

    apply: Callable[..., Value]
    counts: range
    usage: str


_FUNCTIONS = {
    "contains": Function(_contains, range(2, 3), "TEXT_OR_LIST, ITEM"),
    "startsWith": Function(functools.partial(_text_test, str.startswith), range(2, 3), "TEXT, START"),
    "endsWith": Function(functools.partial(_text_test, str.endswith), range(2, 3), "TEXT, END"),
    "format": Function(_format, range(1, 256), "PATTERN, VALUE, ..."),
    "replace": Function(_replace, range(3, 4), "TEXT, OLD, NEW"),
    "join": Function(_join, range(1, 3), "LIST, SEPARATOR"),
    "fromJSON": Function(_from_json, range(1, 2), "TEXT"),
    "toJSON": Function(_to_json, range(1, 2), "VALUE"),
    "case": Function(_case, range(3, 256, 2), "TEST, VALUE, ..., OTHERWISE"),
    "strftime": Function(_strftime, range(1, 2), "PATTERN"),
}


_OPERATORS: dict[str, Callable[..., Value]] = {
    "!": lambda value: not _truthy(value),
    "==": _equal,
    "!=": lambda left, right: not _equal(left, right),
    "<": functools.partial(_in_order, operator.lt),
    "<=": functools.partial(_in_order, operator.le),
    ">": functools.partial(_in_order, operator.gt),
    ">=": functools.partial(_in_order, operator.ge),
    "[]": _index,
    "*": _filter,
}


def function_of(call: Call) -> Function:
    """Gives the function that a call names. A ValueError says that there is none, or that it takes other values."""
    name = find_key(_FUNCTIONS, call.function)
    if not name:
        raise ValueError(unknown("function", call.function, _FUNCTIONS))
    if len(call.arguments) not in _FUNCTIONS[name].counts:
        raise ValueError(f"wrong number of values; write {name}({_FUNCTIONS[name].usage})")
    return _FUNCTIONS[name]
