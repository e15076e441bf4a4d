"""The configuration language of MONAI bundles: references, macros, and expressions that call no function."""

import ast
import json
import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ttafit.core.extras import import_extra

_REFERENCE = re.compile(r"@(\w+(?:(?:#|::)\w+)*)")
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
}


class BundleConfig:
    """One JSON or YAML file of a bundle. Values are resolved on request, because most of them are never needed."""

    def __init__(self, path: Path, bundle_directory: Path) -> None:
        parse = json.loads if path.suffix == ".json" else import_extra("yaml", "monai", path).safe_load
        self._bundle_directory = bundle_directory
        self.entries: dict[str, Any] = parse(path.read_bytes()) | {"bundle_root": str(bundle_directory)}

    def resolve_value(self, value: Any) -> Any:
        """Return `value` with its references and expressions replaced, or raise a `ValueError` if that needs Python."""
        if isinstance(value, list):
            return [self.resolve_value(entry) for entry in value]
        if isinstance(value, dict):
            return {key: self.resolve_value(entry) for key, entry in value.items()}
        if isinstance(value, str) and value.startswith("$"):
            expression = _REFERENCE.sub(lambda match: repr(self.resolve_value(match[0])), value[1:])
            return _evaluate_node(ast.parse(expression.strip(), mode="eval").body)
        if isinstance(value, str) and value.startswith(("@", "%")):
            config, target = self._follow_reference(value)
            return config.resolve_value(target)
        return value

    def find_components(self, value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the class path and the unresolved arguments of each enabled component in `value`, in order."""
        if isinstance(value, str) and value.startswith("$") and not _REFERENCE.sub("", value[1:]).strip("+ "):
            yield from self.find_components([match[0] for match in _REFERENCE.finditer(value)])  # "$@first + @second"
        elif isinstance(value, str) and value.startswith("$"):
            yield from self.find_components(self.resolve_value(value))
        elif isinstance(value, str) and value.startswith(("@", "%")):
            config, target = self._follow_reference(value)
            yield from config.find_components(target)
        elif isinstance(value, list):
            for entry in value:
                yield from self.find_components(entry)
        elif isinstance(value, dict) and str(self.resolve_value(value.get("_disabled_"))).lower() != "true":
            if value["_target_"].endswith("Compose"):
                yield from self.find_components(value.get("transforms"))
            else:
                yield value["_target_"], {key: entry for key, entry in value.items() if not key.startswith("_")}

    def _follow_reference(self, reference: str) -> tuple["BundleConfig", Any]:
        config, keys = self, re.split("#|::", reference[1:])
        if keys[0].endswith((".json", ".yaml", ".yml")):
            config = BundleConfig(self._bundle_directory / keys.pop(0), self._bundle_directory)
        value: Any = config.entries
        for key in keys:
            value = value[int(key) if isinstance(value, list) else key]
        return config, value


def _evaluate_node(node: ast.expr) -> Any:
    match node:
        case ast.IfExp(test, body, orelse):
            return _evaluate_node(body if _evaluate_node(test) else orelse)
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_evaluate_node(left), _evaluate_node(right))
        case ast.UnaryOp(operation, operand) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_evaluate_node(operand))
        case ast.List(elements) | ast.Tuple(elements):
            return [_evaluate_node(element) for element in elements]
        case ast.Constant() | ast.Dict():
            return ast.literal_eval(node)
    raise ValueError(f"the expression `{ast.unparse(node)}` requires running Python code")
