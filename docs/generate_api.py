"""Write api.md from the signatures and docstrings of the public names: make docs"""

import ast
import inspect
import re
import textwrap
import typing
from pathlib import Path

import ttafit

HEADER = """# Python reference

This page is generated from the docstrings. [Commands and Python](usage.md#python) has examples.
"""


def render_signature(function: typing.Callable[..., object]) -> str:
    """The source keeps the names of type aliases, which `inspect.signature` would expand."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    parameters = ast.unparse(definition.args).replace("=", " = ")
    signature = f"{function.__name__}({parameters}) -> {ast.unparse(definition.returns)}"
    return f"```text\n{textwrap.fill(signature, 116, subsequent_indent='    ')}\n```"


def render_docstring(member: object) -> str:
    """Convert the sections of a Google-style docstring to Markdown."""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(member) or "")
    text = re.sub(r"^ {4}(\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^(Args|Returns|Raises|Attributes):$", r"**\1**\n", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}", "", text, flags=re.MULTILINE)


def render_class(public_class: type) -> list[str]:
    paragraphs = [render_docstring(public_class)]
    for name, member in vars(public_class).items():
        function = getattr(member, "__func__", None) or getattr(member, "fget", member)
        if inspect.isfunction(function) and function.__doc__ and not name.startswith("_"):
            signature = [] if isinstance(member, property) else [render_signature(function)]
            paragraphs += [f"### {public_class.__name__}.{name}", *signature, render_docstring(function)]
    return paragraphs


def list_result_classes(annotation: object) -> list[type]:
    if isinstance(annotation, type):
        return [annotation] if annotation.__module__.startswith("ttafit.") else []
    return [result for argument in typing.get_args(annotation) for result in list_result_classes(argument)]


def render_reference() -> str:
    members = [getattr(ttafit, name) for name in sorted(ttafit.__all__)]
    functions = list(filter(inspect.isfunction, members))
    classes = set(filter(inspect.isclass, members))
    for function in functions:
        annotation = function.__annotations__["return"]
        classes.update(list_result_classes(function.__globals__.get(annotation, annotation)))
    paragraphs = []
    for function in functions:
        paragraphs += [f"## {function.__name__}", render_signature(function), render_docstring(function)]
    for public_class in sorted(classes, key=lambda public_class: public_class.__name__):
        paragraphs += [f"## {public_class.__name__}", *render_class(public_class)]
    return HEADER + "\n" + "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_reference())
