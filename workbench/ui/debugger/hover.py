"""Finds the value of the name under the pointer, while its run is halted."""

from PySide6.QtGui import QTextCursor

from engine.protocol.commands import Evaluate
from engine.protocol.errors import EngineError
from workbench.state.workspace.documents import same_line
from workbench.state.workspace.name_at_cursor import function_at, name_at
from workbench.ui.debugger.frames import Frames
from workbench.ui.debugger.marker import Marker
from workbench.ui.editor.assistant_requests import text_before
from workbench.ui.editor.code_edit import CodeEdit
from workbench.ui.services.engine_link import EngineLink

# For values of these types, the docstring says more than the value does.
_DOCUMENTED = {"function", "builtin_function_or_method", "method", "module", "type"}


async def value_under(
    link: EngineLink, frames: Frames, marker: Marker, tab: CodeEdit, cursor: QTextCursor
) -> str:
    """Evaluates the name in a frame of the function that contains it, never in a namesake's frame."""
    column = len(text_before(cursor, QTextCursor.MoveOperation.StartOfBlock))
    halted, name = frames.halted, name_at(cursor.block().text(), column)
    module = marker.module_in(tab, halted) if halted else None
    if not (halted and name and frames.chosen) or module is None:
        return ""
    source = halted.run.source_of(module)
    if not (line := same_line(tab.text, source, cursor.blockNumber() + 1)):
        return ""
    function, (task, first) = function_at(source, line), frames.chosen
    own = ((depth, each) for depth, each in enumerate(frames.stack) if each.module == module)
    depths = [depth for depth, each in own if function_at(source, each.line) == function]
    if function and not depths:
        return ""
    frame = (task, min(depths, key=lambda depth: abs(depth - first))) if function else None
    expression = name
    if module and not frame:  # Without a frame, the guest would look among the program's globals.
        imported = next(each.name for each in halted.run.modules.values() if each.file == module)
        expression = f"__import__('sys').modules[{imported!r}].{name}"
    try:
        value = await link.request(Evaluate(halted.number, frame, expression))
    except EngineError:
        return ""
    if value.error or value.type in _DOCUMENTED or halted is not frames.halted:
        return ""
    return (
        f"{name} = {frames.tokens.beside(halted.run, name, value)}\n{value.type}"
        + ", in the past" * halted.past
    )
