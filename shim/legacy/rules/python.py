"""Python's standard library, since 3.6."""

from __future__ import annotations

from ..forms import dropped
from ..rule import Call, Module, Name, Rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CONTAINERS = """Awaitable Coroutine AsyncIterable AsyncIterator AsyncGenerator Hashable Iterable Iterator Generator
    Reversible Sized Container Callable Collection Set MutableSet Mapping MutableMapping MappingView KeysView ItemsView
    ValuesView Sequence MutableSequence"""
_ASSERTS = dict(
    assertEquals="assertEqual",
    assertNotEquals="assertNotEqual",
    assertAlmostEquals="assertAlmostEqual",
    assertRegexpMatches="assertRegex",
    assertRaisesRegexp="assertRaisesRegex",
    assert_="assertTrue",
)
_RANDOM = ("random:", "random:Random.")


def _local_rank(parse: Any, parser: Any, args: Any = None, namespace: Any = None) -> Any:
    """Before the call, since `parse_known_args` would pass the flag over and leave every process at rank 0."""
    import sys

    declared = parser._option_string_actions
    if "--local_rank" not in declared or "--local-rank" in declared or not isinstance(args, list | tuple | None):
        return NotImplemented
    words = list(sys.argv[1:] if args is None else args)
    for index, word in enumerate(words):
        if word == "--":
            break
        if str(word).partition("=")[0] == "--local-rank":
            words[index] = word.replace("l-r", "l_r", 1)
            return parse(parser, words, namespace)
    return NotImplemented


def _universal_newlines(function: Any, file: Any, mode: Any, *args: Any, **kwargs: Any) -> Any:
    """Here, and not among the stand-ins, since a file that is merely missing must not set off an import."""
    if not isinstance(mode, str) or "U" not in mode or set(mode) & set("wxa+"):
        return NotImplemented
    return function(file, "rb" if "b" in mode else "r", *args, **kwargs)


def _late_flags(compile: Any, pattern: Any, flags: int = 0) -> Any:
    import sys

    error: Any = sys.exc_info()[1]
    if "global flags not at the start" not in str(error):
        return NotImplemented
    end = pattern.index(")" if isinstance(pattern, str) else b")", error.pos) + 1
    moved = pattern[error.pos : end] + pattern[: error.pos] + pattern[end:]
    return sys.modules[compile.__module__].compile(moved, flags)  # with this rule, since there may be more


RULES: list[Rule] = [
    Call(
        "argparse:ArgumentParser.parse_known_args",
        "torch 2.0",
        "the launcher's `--local-rank` reaches a script's `--local_rank`",
        _local_rank,
        first=True,
    ),
    Call("argparse:_ActionsContainer._check_help", "3.14", "a bare `%` in a help text", lambda check, *args: None),
    Name("array:array.fromstring", "3.9", "array:array.frombytes"),
    Name("array:array.tostring", "3.9", "array:array.tobytes"),
    Name("asyncio:coroutine", "3.11", ".python:coroutine"),
    Name("base64:decodestring", "3.9", "base64:decodebytes"),
    Name("base64:encodestring", "3.9", "base64:encodebytes"),
    Call("builtins:open", "3.11", "the mode `U`", _universal_newlines),
    Module("cgi", "3.13", ".cgi", "`escape` and `parse_header`"),
    Name("cgi:escape", "3.8", ".cgi:escape"),
    *(
        Name(f"collections:{name}", "3.10", f"collections.abc:{name}", "from `collections.abc`")
        for name in _CONTAINERS.split()
    ),
    Name("configparser:RawConfigParser.readfp", "3.12", "configparser:RawConfigParser.read_file"),
    Name("configparser:SafeConfigParser", "3.12", "configparser:ConfigParser"),
    Call("dataclasses:_get_field", "3.11", "a dataclass as a field's default", ".python:unhashable_default"),
    Name("fractions:gcd", "3.9", ".python:gcd"),
    Name("html.parser:HTMLParser.unescape", "3.9", ".python:unescape"),
    Module("imghdr", "3.13", ".imghdr", "`what`, for the common formats"),
    Module("imp", "3.12", ".imp", "loading source files and packages"),
    Name("importlib:find_loader", "3.12", ".python:find_loader"),
    *(Name(f"inspect:{name}", "3.11", f".python:{name}") for name in ("ArgSpec", "formatargspec", "getargspec")),
    Call("json:loads", "3.9", "`encoding=`", dropped("encoding")),
    Name("locale:format", "3.12", "locale:format_string"),
    Call("math:factorial", "3.10", "a whole float", ".python:whole_floats"),
    Module("pipes", "3.13", "shlex", "`quote`, from `shlex`"),
    *(Name(f"pkgutil:{name}", "3.14", ".python:find_loader") for name in ("find_loader", "get_loader")),
    *(Name(f"platform:{name}", "3.8", ".python:linux_distribution") for name in ("dist", "linux_distribution")),
    *(Call(f"{home}sample", "3.11", "from a set", ".python:sample") for home in _RANDOM),
    *(Call(f"{home}seed", "3.11", "with a numpy integer or a tuple", ".python:seed") for home in _RANDOM),
    *(Call(f"{home}randrange", "3.12", "whole floats", ".python:whole_floats") for home in _RANDOM),
    *(Call(f"{home}randint", "3.14", "whole floats", ".python:whole_floats") for home in _RANDOM),
    *(Call(f"{home}shuffle", "3.11", "a `random` function", ".python:shuffle") for home in _RANDOM),
    Name("re:_pattern_type", "3.7", "re:Pattern"),
    Call("re._compiler:compile", "3.11", "flags such as `(?i)` in the middle of a pattern", _late_flags),
    Name("sys:setcheckinterval", "3.9", lambda interval: None, "does nothing, as before"),
    Name("threading:Thread.isAlive", "3.9", "threading:Thread.is_alive"),
    Name("time:clock", "3.8", "time:process_time"),
    *(Name(f"unittest:TestCase.{old}", "3.12", f"unittest:TestCase.{new}") for old, new in _ASSERTS.items()),
    Name("xml.etree.ElementTree:Element.getchildren", "3.9", lambda element: list(element)),
    Name("xml.etree.ElementTree:Element.getiterator", "3.9", "xml.etree.ElementTree:Element.iter"),
    Name("xml.etree.ElementTree:ElementTree.getiterator", "3.9", lambda tree, tag=None: list(tree.iter(tag))),
]
