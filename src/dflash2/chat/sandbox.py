"""The process in which chat templates run, so that one which loops or builds a huge string can be stopped.

It is started as a script, and imports nothing of dflash2. Each line of its input is a JSON request, and each line of
its output a JSON answer. Templates render as they do in transformers.
"""

import faulthandler
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=options.pop("ensure_ascii", False), **options)


def _as_function(kind: type) -> Callable[..., object]:
    """Given the class itself, a template could call its methods, and change a dict despite the sandbox."""
    return lambda *items, **more: kind(*items, **more)


@lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    helpers = {
        "dict": _as_function(dict),
        "namespace": _as_function(jinja2.utils.Namespace),
        "raise_exception": _refuse,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    return environment.from_string(source, helpers)


def _answer(request: dict[str, Any]) -> str:
    faulthandler.dump_traceback_later(request["seconds"], exit=True)  # its thread needs no GIL to end the process
    try:
        text = _compiled(request["source"]).render(request["variables"])
        if len(text) > request["characters"]:
            raise MemoryError
        return json.dumps({"text": text})
    except MemoryError:
        os._exit(1)
    except jinja2.TemplateSyntaxError as error:
        return json.dumps({"error": f"line {error.lineno}: {error}"[:1000], "syntax": True})
    except Exception as error:  # a template is a program, and can fail like any other
        return json.dumps({"error": str(error)[:1000] or type(error).__name__})
    finally:
        faulthandler.cancel_dump_traceback_later()


def main(max_bytes: int) -> None:
    with suppress(ImportError, ValueError):  # Windows has no such limit, and a lower one may be set already
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    print(flush=True)  # ready
    for line in sys.stdin:
        print(_answer(json.loads(line)), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
