"""Ends a template's searching loops once they have found what they look for.

Plain Jinja has no `break`. So templates go through all messages, and a flag makes the later iterations idle.
"""

from jinja2 import nodes


def end_searches(tree: nodes.Template) -> None:
    """Adds a `break` to each loop whose iterations do nothing from the time when its flag is false."""
    for loop in list(tree.find_all(nodes.For)):
        if flag := _flag_of(loop):
            branch = loop.body[-1]
            assert isinstance(branch, nodes.If)
            branch.else_ = [nodes.If(nodes.Not(flag), [nodes.Break()], [], [])]


def _flag_of(loop: nodes.For) -> nodes.Node | None:
    """The body must be harmless assignments, and then one `if` whose test begins with the flag."""
    if loop.else_ or loop.test or loop.recursive or not isinstance(loop.target, nodes.Name):
        return None
    match loop.iter:  # A generator could fail at a later item.
        case nodes.Getitem(arg=nodes.Slice()) | nodes.Call(node=nodes.Name(name="range")):
            pass
        case _:
            return None
    match loop.body:
        case [*assignments, nodes.If(test=flag, elif_=[], else_=[])]:
            pass
        case _:
            return None
    local, values = {"loop", loop.target.name}, []
    for each in assignments:
        if not (isinstance(each, nodes.Assign) and isinstance(each.target, nodes.Name)):
            return None
        local.add(each.target.name)
        values.append(each.node)
    while isinstance(flag, nodes.And):
        flag = flag.left
    match flag.node if isinstance(flag, nodes.Not) else flag:
        case nodes.Getattr(node=nodes.Name(name=name)) if name not in local:
            return flag if all(_is_harmless(each, local) for each in values) else None
    return None


def _is_harmless(value: nodes.Node, local: set[str]) -> bool:
    """Returns whether an expression has no effect, and cannot fail once it has worked in one iteration."""
    match value:
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Name()):
            return name not in local  # An item that is not there is only undefined.
    return _is_steady(value, local)


def _is_steady(value: nodes.Node, local: set[str]) -> bool:
    """Returns whether an expression has no effect, and has the same type in each iteration."""
    match value:
        case nodes.Const() | nodes.Getattr(node=nodes.Name(name="loop"), attr="index" | "index0"):
            return True
        case nodes.Name(name=name) | nodes.Filter(node=nodes.Name(name=name), name="length", args=[]):
            return name not in local
        case nodes.Add(left=left, right=right) | nodes.Sub(left=left, right=right):
            return _is_steady(left, local) and _is_steady(right, local)
    return False
