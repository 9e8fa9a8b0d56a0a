"""The Messages panel shows texts, blobs, tool calls, broadcasts and topics, and lets the user send."""

from PySide6.QtWidgets import QLineEdit

from engine.protocol.commands import Publish
from engine.protocol.values import BUFFERED, MAX_MESSAGE
from workbench.figures.data import Figure
from workbench.state.run_info import RunInfo
from workbench.state.spelling import counted, one_line
from workbench.state.traffic.messages import KEPT_MESSAGES, Message, Topic
from workbench.ui.hub import Hub
from workbench.ui.panels.columns import count_column, number_column, spelled, text_column
from workbench.ui.panels.controls import filter_field, stacked
from workbench.ui.panels.messages.diagram import Diagram
from workbench.ui.panels.messages.figure import sequence_of
from workbench.ui.panels.panel import Panel
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.style.theme import GAP, tint
from workbench.ui.widgets.basic import IconButton, button, choices, column, configure, row, strip
from workbench.ui.widgets.files import choose_blob, save_blob
from workbench.ui.widgets.table import Column, Table

_MOST_EXPORTED = 40
_KINDS = {
    "All kinds": None,
    "Texts": "text",
    "Blobs": "blob",
    "Tools": "tool",
    "Topics": "topic",
    "Drops": "dropped",
}


def _name(run: RunInfo | None) -> str:
    return f"#{run.number}" if run else "you"


def _sender(message: Message) -> str:
    return "" if message.kind == "dropped" and not message.sender else _name(message.sender)


def _receivers(message: Message) -> str:
    if message.reached > 2:
        return f"{message.reached} runs"
    return ", ".join(map(_name, message.receivers)) or "nobody"


def _kind(message: Message) -> str:
    if message.kind == "tool":
        return "tool call" if message.sender else "tool error" if message.failed else "tool result"
    return one_line(message.topic or "") if message.kind == "topic" else message.kind


def _fullest(topic: Topic) -> int:
    return max((each.level for each in topic.subscriptions.values()), default=0)


def _subscribers(topic: Topic) -> str:
    subscriptions = list(topic.subscriptions.values())[:30]
    lines = [f"#{each.run.number}: {each.level} of {BUFFERED} buffered" for each in subscriptions]
    return "\n".join([topic.name.text, *lines])


class MessagesPanel(Panel):
    title = "Messages"
    shows_all_runs = True

    def __init__(self, hub: Hub, link: EngineLink) -> None:
        super().__init__(hub)
        self._link = link
        self._listed: object = None
        self._focus: object = None
        self._origin = 0.0
        self._space: str | None = None  # This is the space of the picked topic, until its name is edited.
        theme = hub.theme

        def colour(run: RunInfo | None) -> str | None:
            return theme.run_colour(run.number) if run else None

        def elapsed(time: float) -> str:
            return f"{time - self._origin:,.3f}"

        log_columns: list[Column[Message]] = [
            number_column("Time", "Seconds since the first run began", lambda each: each.time, elapsed, 8),
            Column("From", "", _sender, 5, words=True, colour=lambda each: colour(each.sender)),
            text_column("To", "", _receivers, 8),
            text_column("Kind", "Or its topic", _kind, 13),
            text_column("Message", "", lambda each: one_line(each.text), 16, grows=True),
        ]
        self.log = Table(theme, "Log of messages", log_columns)
        self.log.is_marked = lambda each: each is hub.focus
        self.log.is_faint = lambda each: each.kind == "dropped"
        self.log.describe = lambda each: each.text
        self.diagram = Diagram(hub)
        topic_columns: list[Column[Topic]] = [
            text_column(
                "Topic",
                "Point at one for its subscribers",
                lambda each: spelled(each.name, hub.session.user),
                7,
                grows=True,
            ),
            count_column("Subs", "Subscribers", lambda each: len(each.subscriptions), 3),
            count_column("Buffer", f"The fullest, of {BUFFERED}", _fullest, 3)._replace(
                bar=lambda each: (_fullest(each) / BUFFERED, tint(theme.colours.warning, 0.4))
            ),
            count_column("Sent", "", lambda each: each.sent),
            count_column("Lost", "", lambda each: each.dropped, 4),
        ]
        self.topics = Table(theme, "Topics", topic_columns)
        self.topics.describe = _subscribers
        self.topics.setFixedWidth(82 * GAP)
        self.filter = filter_field("Filter by text, topic or #run", "Filter")
        self.kind = choices("Which messages", _KINDS, self.refresh)
        self.mode = choices("How to show them", ("Log", "Diagram"), self.refresh)
        self._views = stacked(self.log, self.diagram)
        self.topic = configure(
            QLineEdit(), placeholderText="Topic, if any", accessibleName="Topic", maximumWidth=36 * GAP
        )
        self.text = configure(QLineEdit(), accessibleName="Message", maxLength=MAX_MESSAGE)
        self.attach = IconButton(
            theme, "paperclip", "Send a file to the selected run", lambda: hub.spawn(self._send_file())
        )
        self.save_button = button("Save blob…", "The selected one", self._save)
        heading = strip(self.filter, self.kind, self.mode)
        footing = strip(self.topic, self.text, self.attach, self.save_button)
        self.set_content(column(heading, row(self._views, self.topics), footing))
        self.log.picked_row.connect(self._select)
        self.diagram.picked.connect(self._select)
        self.topics.picked_row.connect(self._pick_topic)
        for signal in (self.topic.textChanged, link.switched):
            signal.connect(lambda: setattr(self, "_space", None))
        for field in (self.filter, self.topic):
            field.textChanged.connect(self.refresh)
        self.text.returnPressed.connect(self._send)

    def figure(self) -> Figure | None:
        """It begins with the first message in view, if there are too many for a page."""
        rows = self.log.rows
        top = self.diagram.verticalScrollBar().value() if self.mode.currentIndex() else self.log.rowAt(0)
        start = max(min(top, len(rows) - _MOST_EXPORTED), 0)
        shown = rows[start : start + _MOST_EXPORTED]
        title = f"Messages {start + 1:,} to {start + len(shown):,} of {len(rows):,}" * (
            len(shown) < len(rows)
        )
        return [sequence_of(shown, title)] if shown else None

    def refresh(self) -> None:
        session, run, focus = self.hub.shown, self.hub.selection.run, self.hub.focus
        messages, bar = session.traffic.messages, self.log.verticalScrollBar()
        self._origin = session.runs[0].started if session.runs else 0
        text, kind = self.filter.text().casefold(), _KINDS[self.kind.currentText()]
        wanted = text, kind, self.mode.currentIndex(), messages
        view_bar = self.diagram.verticalScrollBar() if self.mode.currentIndex() else bar
        same = isinstance(self._listed, tuple) and self._listed[0] == wanted
        following = not same or view_bar.value() == view_bar.maximum()
        # A full log moves under a reader who has scrolled up, so it holds still for them.
        is_due = self._listed != (wanted, messages.logged) and (following or messages.logged <= KEPT_MESSAGES)
        if is_due or not self.on_screen:  # A hidden panel is refreshed to release old runs.
            self._listed = wanted, messages.logged
            rows = list(messages.log)
            if text or kind:
                rows = [each for each in rows if _matches(each, text, kind)]
            self.log.show_rows(rows)
            self.diagram.show_messages(rows)
            if following:
                self.log.scrollToBottom()
                view_bar.setValue(view_bar.maximum())
        if focus is not self._focus and isinstance(focus, Message) and focus in self.log.rows:
            self.log.scrollTo(self.log.model().index(self.log.rows.index(focus), 0))
        self._focus = focus
        self._views.setCurrentIndex(self.mode.currentIndex())
        self._views.update()
        self.setFocusProxy(self.diagram if self.mode.currentIndex() else self.log)
        self.topics.show_rows(list(messages.topics.values()))
        self.topics.setVisible(bool(messages.topics))
        reachable, live = bool(run and run.controllable), not session.recording
        self.text.setEnabled(live and (reachable or bool(self.topic.text())))
        self.topic.setEnabled(live)
        self.attach.setEnabled(reachable)
        unread = f", which has {run.activity.unread} unread" if run and run.activity.unread else ""
        if self.topic.text():
            target = f"Publish to {self.topic.text()}"
        elif run and reachable:
            target = f"Send to #{run.number}{unread}"
        else:
            target = "Select a live run, or name a topic"
        self.text.setPlaceholderText(target)
        self.save_button.setEnabled(isinstance(focus, Message) and focus.blob is not None)
        counts = messages.counts
        kept = f" · the latest {KEPT_MESSAGES:,} are listed" * (messages.logged > KEPT_MESSAGES)
        calls = f" · {counted(counts['tool'], 'tool call')}" * bool(counts["tool"])
        self.show_content(
            f"{counted(counts['text'], 'text')} · {counted(counts['blob'], 'blob')} · {counted(counts['topic'], 'broadcast')} · {counts['dropped']:,} dropped{calls}{kept}"
        )

    def _select(self, message: Message) -> None:
        run = message.sender or next(filter(None, message.receivers), self.hub.selection.run)
        self.hub.select_evidence(run, message)

    def _pick_topic(self, topic: Topic) -> None:
        self.topic.setText(topic.name.text)
        self._space = topic.name.space

    def _send(self) -> None:
        if topic := self.topic.text():
            self._link.command(Publish(topic, self.text.text(), self._space))
        elif (run := self.hub.selection.run) and run.controllable:
            self.hub.message_entered.emit(run, self.text.text())
        self.text.clear()

    async def _send_file(self) -> None:
        if (run := self.hub.selection.run) and (data := await choose_blob(self.hub, self)) is not None:
            self.hub.message_entered.emit(run, data)

    def _save(self) -> None:
        if isinstance(focus := self.hub.focus, Message) and focus.blob:
            self.hub.spawn(save_blob(self.hub, self, focus.blob))


def _matches(message: Message, text: str, kind: str | None) -> bool:
    if kind and message.kind != kind:
        return False
    if text[:1] == "#" and text[1:].isdecimal():
        return text in map(_name, (message.sender, *message.receivers))
    return text in message.text.casefold() or text in (message.topic or "").casefold()
