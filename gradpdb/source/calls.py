"""What the running expression calls, and what its statement writes to."""

import ast

from ..model import Frame
from .tree import last_name, running


def is_readable(frame: Frame | None) -> bool:
    """Whether the other questions can be answered for this frame."""
    return running(frame) is not None


def called_name(frame: Frame | None) -> str | None:
    """`logdet` while `torch.logdet(w)` runs. None if what runs is no call."""
    call = running_call(frame)
    return None if call is None else last_name(call.func)


def keywords(frame: Frame | None) -> set[str]:
    """The names of the running call's keyword arguments."""
    call = running_call(frame)
    return {each.arg for each in (call.keywords if call else ()) if each.arg}


def running_call(frame: Frame | None) -> ast.Call | None:
    found = running(frame)
    return found.node if found and isinstance(found.node, ast.Call) else None


def is_subscript_store(frame: Frame | None) -> bool:
    """Whether what runs is the store of `x[i] = value`."""
    found = running(frame)
    node = found and found.node
    return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)


def assigned_name(frame: Frame | None) -> str | None:
    """The variable or attribute that the running statement assigns to: `self.h` for `self.h[0]`."""
    found = running(frame)
    target = _target(found.statement) if found else None
    while isinstance(target, ast.Subscript):
        target = target.value
    return ast.unparse(target) if isinstance(target, ast.Name | ast.Attribute) else None


def writes_through(frame: Frame | None, attribute: str) -> bool:
    """Whether a running write reaches its target by that attribute, as `w.data.add_(1)` does."""
    found = running(frame)
    if found is None:
        return False
    targets = [_target(found.statement)]
    if isinstance(call := found.node, ast.Call):
        # `w.add_(g.data)` writes to `w`; `nn.init.zeros_(w.data)` writes to its argument.
        is_initialiser = (
            isinstance(call.func, ast.Attribute) and last_name(call.func.value) == "init"
        )
        targets = [call.func, *(call.args[:1] if is_initialiser else ())]
        targets += [each.value for each in call.keywords if each.arg == "out"]
    return any(each is not None and _goes_through(each, attribute) for each in targets)


def _goes_through(target: ast.expr, attribute: str) -> bool:
    match target:
        case ast.Attribute(attr=name) if name == attribute:
            return True
        case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.Call(func=inner):
            return _goes_through(inner, attribute)
    return False


def _target(statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.Assign(targets=[target, *_]) | ast.AugAssign(target) | ast.AnnAssign(target):
            return target
    return None
