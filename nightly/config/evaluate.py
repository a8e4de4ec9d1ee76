"""Gives an expression its value, by GitHub Actions' rules. Nothing is run as code.

There is one difference. A number from a matrix keeps the text that was typed: `3.10` is written out as `3.10`, and
does not equal the string '3.1'.
"""

import json
import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from nightly.config.matrix import find_key
from nightly.config.syntax import Call, Expression, Literal, Name
from nightly.config.yamlfile import Unquoted
from nightly.support.errors import unknown

MAX_LENGTH = 1 << 16
TOO_LONG = f"expands past the limit of {MAX_LENGTH:,} characters"
_DECIMAL = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

Value = Any  # None, a bool, a float, a str, or a list or dict of these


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
    values = [evaluate(argument, look_up) for argument in expression.arguments]
    match expression.function:
        case "!":
            return not _truthy(values[0])
        case "==" | "!=":
            return _equal(*values) == (expression.function == "==")
        case "[]":
            return _item(*values)
        case sign if sign in _ORDER:
            return _ORDER[sign](*_comparable(*values))
    return function_of(expression).apply(*values)


def as_text(value: Value) -> str:
    """Writes a value out. Null is empty text, and a list or mapping is an error."""
    if isinstance(value, dict | list):
        raise ValueError("this gives several values; name one of them, or join() them")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value + 0:.15g}"
    return "" if value is None else "".join(value)


def _typed(value: Value) -> Value:
    """The boolean or number that GitHub would read where a matrix has no quotes; any other value as it is."""
    if not isinstance(value, Unquoted):
        return value
    if value in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return value[0] in "tT"
    return number if math.isfinite(number := _number(value)) else value


def _number(value: Value) -> float:
    if not isinstance(value, str):
        return math.nan if isinstance(value, dict | list) else float(value or 0)
    text = value.strip() or "0"
    if re.fullmatch(r"0x[0-9a-fA-F]{1,200}", text):
        return float.fromhex(text)
    return float(text) if _DECIMAL.fullmatch(text) else math.nan


def _truthy(value: Value) -> bool:
    return isinstance(value, dict | list) or bool(_typed(value))


def _comparable(left: Value, right: Value) -> tuple[Any, Any]:
    """Two strings compare ignoring case. Any other pair compares as numbers."""
    left, right = _typed(left), _typed(right)
    if isinstance(left, str) and isinstance(right, str):
        return left.upper(), right.upper()
    return _number(left), _number(right)


def _equal(left: Value, right: Value) -> bool:
    if isinstance(left, dict | list):
        return left is right
    if all(isinstance(side, str) and "." in side for side in (left, right)):  # versions, though 3.10 is 3.1 as a number
        return bool(left.upper() == right.upper())
    return bool(operator.eq(*_comparable(left, right)))


def _item(holder: Value, key: Value) -> Value:
    if isinstance(holder, list):
        index = _number(key)
        return holder[int(index)] if 0 <= index < len(holder) else None
    if isinstance(holder, dict) and not isinstance(key, dict | list):
        return holder.get(find_key(holder, as_text(key)))
    return None


def _text_test(test: Callable[[str, str], bool]) -> Callable[[Value, Value], bool]:
    def apply(text: Value, part: Value) -> bool:
        are_single = not any(isinstance(side, dict | list) for side in (text, part))
        return are_single and test(as_text(text).upper(), as_text(part).upper())

    return apply


def _contains(holder: Value, item: Value) -> bool:
    if isinstance(holder, list):
        return any(_equal(item, entry) for entry in holder)
    return _text_test(str.__contains__)(holder, item)


def _joined(pieces: list[str], separator: str = "") -> str:
    if sum(map(len, pieces)) + len(separator) * (len(pieces) - 1) > MAX_LENGTH:
        raise ValueError(TOO_LONG)
    return separator.join(pieces)


def _format(pattern: Value, *values: Value) -> str:
    text = as_text(pattern)

    def filled(piece: str) -> str:
        if piece in ("{", "}"):
            raise ValueError(f"format() cannot read {text[:80]!r}; write {{0}} for a value, and double any other brace")
        if piece in ("{{", "}}"):
            return piece[0]
        if not piece.startswith("{"):
            return piece
        if int(piece[1:-1]) >= len(values):
            raise ValueError(f"format() has no value for {piece} in {text[:80]!r}; the first is {{0}}")
        return as_text(values[int(piece[1:-1])])

    return _joined([filled(piece) for piece in re.findall(r"\{\{|\}\}|\{[0-9]{1,3}\}|[{}]|[^{}]+", text)])


def _replace(text: Value, old: Value, new: Value) -> str:
    if not as_text(old):
        raise ValueError("replace() cannot look for empty text")
    return _joined(as_text(text).split(as_text(old)), as_text(new))


def _join(items: Value, separator: Value = ",") -> str:
    return _joined([as_text(item) for item in (items if isinstance(items, list) else [items])], as_text(separator))


def _from_json(text: Value) -> Value:
    try:
        return json.loads(as_text(text), parse_int=float)
    except json.JSONDecodeError as error:
        raise ValueError(f"fromJSON() cannot read {as_text(text)[:80]!r}: {error.msg}") from None


class Function(NamedTuple):
    """A function of the expression language, and how many values it takes."""

    apply: Callable[..., Value]
    counts: range
    usage: str


_FUNCTIONS = {
    "contains": Function(_contains, range(2, 3), "TEXT_OR_LIST, ITEM"),
    "startsWith": Function(_text_test(str.startswith), range(2, 3), "TEXT, START"),
    "endsWith": Function(_text_test(str.endswith), range(2, 3), "TEXT, END"),
    "format": Function(_format, range(1, 256), "PATTERN, VALUE, ..."),
    "replace": Function(_replace, range(3, 4), "TEXT, OLD, NEW"),
    "join": Function(_join, range(1, 3), "LIST, SEPARATOR"),
    "fromJSON": Function(_from_json, range(1, 2), "TEXT"),
}


def function_of(call: Call) -> Function:
    """Gives the function that a call names. A ValueError says that there is none, or that it takes other values."""
    if not (name := find_key(_FUNCTIONS, call.function)):
        raise ValueError(unknown("function", call.function, _FUNCTIONS))
    if len(call.arguments) not in _FUNCTIONS[name].counts:
        raise ValueError(f"wrong number of values; write {name}({_FUNCTIONS[name].usage})")
    return _FUNCTIONS[name]
