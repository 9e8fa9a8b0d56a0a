"""The value of the name under the pointer, while its run stands still."""

from PySide6.QtGui import QTextCursor

from engine.protocol.commands import Evaluate
from engine.protocol.errors import EngineError
from workbench.state.workspace.documents import same_line
from workbench.state.workspace.names import function_at, name_at
from workbench.ui.debugger.frames import Frames
from workbench.ui.debugger.marker import Marker
from workbench.ui.editor.asking import text_before
from workbench.ui.editor.code_edit import CodeEdit
from workbench.ui.services.engine_link import EngineLink

_DOCUMENTED = {"function", "builtin_function_or_method", "method", "module", "type"}  # a docstring says more


async def value_under(
    link: EngineLink, frames: Frames, marker: Marker, tab: CodeEdit, cursor: QTextCursor
) -> str:
    """It comes from a frame of the function that the name is in, never from another that has the same name."""
    column = len(text_before(cursor, QTextCursor.MoveOperation.StartOfBlock))
    halted, name = frames.halted, name_at(cursor.block().text(), column)
    if not (halted and name and frames.chosen and marker.shows(tab, halted)):
        return ""
    source = halted.run.source
    if not (line := same_line(tab.text, source, cursor.blockNumber() + 1)):
        return ""
    function, (task, first) = function_at(source, line), frames.chosen
    depths = [depth for depth, each in enumerate(frames.stack) if function_at(source, each.line) == function]
    if function and not depths:
        return ""
    frame = (task, min(depths, key=lambda depth: abs(depth - first))) if function else None
    try:
        value = await link.request(Evaluate(halted.number, frame, name))
    except EngineError:
        return ""
    if value.error or value.type in _DOCUMENTED or halted is not frames.halted:
        return ""
    return f"{name} = {value.text}\n{value.type}" + ", in the past" * halted.past
