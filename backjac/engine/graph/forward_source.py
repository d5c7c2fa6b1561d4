"""Which of the values that a custom Function's forward keeps are constants, as far as its source proves it.

The forward ran with autograd off, so no graph says what a kept value was computed from. Nor do its entries: a slope
may happen to hold only zeros and ones. So the assignments of the forward are followed, whichever branch they are in.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

#: Functions and attributes whose results are piecewise constant in their arguments, so their derivative is zero.
FLAT = {
    *("shape", "size", "dim", "ndim", "numel", "len", "dtype", "device"),
    *("eq", "ne", "gt", "ge", "lt", "le", "isnan", "isinf", "isfinite", "argmax", "argmin", "argsort"),
    *("sign", "round", "floor", "ceil", "trunc", "bool", "int", "long", "byte"),
    *("zeros_like", "ones_like", "empty_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_empty"),
}
#: Methods that read the values of their own tensor, but only the shape or the dtype of their arguments.
LIKE = {"to", "type_as", "view_as", "expand_as", "reshape_as"}


class Kept(NamedTuple):
    """What a forward keeps, by name: attributes of ctx, saved tensors ("saved_tensors[0]") and outer variables.

    Attributes:
        constant: The attributes and saved tensors that are proved not to depend on the inputs.
        leaked: The outer variables that may have been given a value that depends on them.
    """

    constant: frozenset[str]
    leaked: frozenset[str]


@functools.lru_cache(maxsize=256)
def kept_by(function: Callable[..., Any], moving: tuple[bool, ...], sets_up: bool) -> Kept | None:
    """Which of the values that ``function`` keeps depend on its inputs; None if its source cannot be read.

    Args:
        function: ``forward(ctx, *inputs)`` or, with ``sets_up``, ``setup_context(ctx, inputs, output)``.
        moving: For each input, whether derivatives are taken through it.
    """
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef) or not (names := [a.arg for a in tree.args.posonlyargs + tree.args.args]):
        return None
    flow = _Flow(tree, names, moving if sets_up else None, inspect.unwrap(function))
    if sets_up:
        flow.moved |= {*names[1:], *(str(index) for index, moves in enumerate(moving) if moves)}
    else:
        flow.moved |= {name for name, moves in zip(names[1:], moving) if moves}
    if tree.args.vararg:
        flow.moved.add(tree.args.vararg.arg)
    return flow.kept()


class _Flow:
    """The assignments of one function, and the names whose values depend on ("move with") its inputs."""

    def __init__(self, tree: ast.FunctionDef, arguments: list[str], inputs: tuple[bool, ...] | None, function: Any):
        self._context, self._arguments, self._locals = arguments[0], arguments, function.__code__.co_varnames
        self._modules = {name for name, value in function.__globals__.items() if inspect.ismodule(value)}
        self._inputs: dict[str, list[ast.expr]] = {}  # the tuple that setup_context gets, with a name for each entry
        if inputs is not None:
            self._inputs[arguments[1]] = [ast.Name(str(index)) for index in range(len(inputs))]
        self.moved: set[str] = set()
        self._assigned: list[tuple[str, ast.AST]] = []
        self._changed: list[tuple[str, ast.AST]] = []  # in place
        for node in ast.walk(tree):
            self._read(node)

    def kept(self) -> Kept:
        for name, value in self._changed:  # a change in place also reaches what the tensor may be a view of
            sources = (self._root(source) for target, source in self._assigned if target == name)
            self._changed += {(source, value) for source in sources if source} - set(self._changed)
        flows = self._assigned + self._changed
        while more := {name for name, value in flows if name not in self.moved and self._moves(value)}:
            self.moved |= more
        own = {name for name, _ in self._assigned if name.startswith(".") and self._context not in self.moved}
        return Kept(frozenset(name[1:] for name in own - self.moved), frozenset(self.moved - set(self._locals)))

    def _read(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
                self._assign(target, value)
            case ast.For(target, value) | ast.comprehension(target, value) | ast.withitem(value, ast.expr() as target):
                self._assign(target, ast.Starred(value))
            case ast.AugAssign(target, _, value):
                self._change([target], value)
            case ast.FunctionDef(name):
                self._assigned.append((name, node))
            case ast.Call(ast.Attribute(ast.Name(self._context), method), values):
                for index, value in enumerate(values if method == "save_for_backward" else ()):
                    is_placed = not any(isinstance(each, ast.Starred) for each in values[: index + 1])
                    self._assigned += [(f".saved_tensors[{index}]", value)] * is_placed
            case ast.Call(callee, values, keywords):
                is_in_place = isinstance(callee, ast.Attribute) and callee.attr.endswith("_")
                written = [each.value for each in keywords if each.arg == "out"] + [callee] * is_in_place
                self._change(written + [each for each in values if self._name(each) == self._context], node)
            case ast.Expr(ast.Call(callee, values, keywords) as call) if not self._is_on_context(callee):
                # Its result is dropped, so it may be a kernel that fills the tensors that it is given.
                given = [*values, *(each.value for each in keywords)]
                own = [each for each in given if self._root(each) not in self._arguments]
                self._change(own + [callee] * isinstance(callee, ast.Attribute), call)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            parts = value.elts if isinstance(value, ast.Tuple) else self._inputs.get(self._name(value), [])
            starred = any(isinstance(each, ast.Starred) for each in (*parts, *target.elts))
            for index, part in enumerate(target.elts):
                self._assign(part, parts[index] if len(parts) == len(target.elts) and not starred else value)
        elif name := self._name(target):
            self._assigned.append((name, value))
        else:
            self._change([target], value)

    def _change(self, targets: list[ast.expr], value: ast.AST) -> None:
        self._changed += ((name, value) for target in targets if (name := self._root(target)))

    def _is_on_context(self, callee: ast.expr) -> bool:
        return self._name(callee).startswith(".")

    def _name(self, node: ast.AST) -> str:
        """A variable's name, or ".name" for an attribute of the context. Empty for any other expression."""
        match node:
            case ast.Name(name) if name in self._locals or name not in self._modules:
                return name
            case ast.Attribute(ast.Name(self._context), name):
                return f".{name}"
            case ast.Subscript(ast.Name(name), ast.Constant(int(index))) if name in self._inputs:
                return str(index)
        return ""

    def _root(self, node: ast.AST) -> str:
        """The name that a chain such as ``name.view(-1)[0]`` starts with."""
        if name := self._name(node):
            return name
        if isinstance(node, ast.Call):
            return self._root(node.func) if isinstance(node.func, ast.Attribute) else ""
        return self._root(node.value) if isinstance(node, ast.Attribute | ast.Subscript | ast.Starred) else ""

    def _moves(self, node: ast.AST) -> bool:
        return name in self.moved if (name := self._name(node)) else any(map(self._moves, _operands(node)))


def _operands(node: ast.AST) -> Iterator[ast.AST]:
    """The subexpressions through which an expression can have a derivative."""
    match node:
        case ast.Compare():
            pass
        case ast.Attribute(_, name) | ast.Call(ast.Attribute(_, name) | ast.Name(name)) if name in FLAT:
            pass
        case ast.Call(ast.Attribute(tensor, name)) if name in LIKE:
            yield tensor
        case _:
            yield from ast.iter_child_nodes(node)
