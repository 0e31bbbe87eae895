"""The Python API and the command line, described as JSON data."""

import argparse
import dataclasses
import inspect
import json
from unittest import mock

import dflash2
from dflash2.cli import main


def describe_class(kind):
    methods = {name: method for name, method in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"}
    if not issubclass(kind, Exception):
        methods["__init__"] = kind.__init__
    return {
        "module": kind.__module__,
        "bases": [base.__name__ for base in kind.__mro__[1:]],
        "attributes": [name for name in vars(kind) if name[0] != "_"],
        "fields": [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else [],
        "methods": {name: _describe_parameters(method) for name, method in methods.items()},
    }


def describe_api():
    return {name: describe_class(getattr(dflash2, name)) for name in dflash2.__all__}


def _describe_parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def describe_commands():
    """For each command, its flags by name and its positional arguments by index."""
    (commands,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    return {name: _describe_arguments(parser) for name, parser in commands.choices.items()}


def _parser():
    """The parser that `main` builds, caught as it is about to parse."""

    class Caught(BaseException):
        pass

    def catch(parser, *_):
        raise Caught(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", catch):
        try:
            main([])
        except Caught as caught:
            return caught.args[0]
    raise AssertionError("main parsed no arguments")


def _describe_arguments(parser):
    arguments = {}
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        description = {
            "nargs": action.nargs,
            "default": action.default,
            "const": action.const,
            "accumulates": isinstance(action, argparse._AppendAction),
            "choices": action.choices and list(action.choices),
            "required": action.required,
        }
        for name in action.option_strings or [f"positional {positional.index(action)}"]:
            arguments[name] = json.loads(json.dumps(description, default=str))
    return arguments
