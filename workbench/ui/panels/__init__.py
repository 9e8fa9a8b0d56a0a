"""Lists the dockable panels. A new one needs a module, a line here, and perhaps a place in `layouts.py`."""

from workbench.ui.panels.attention import AttentionPanel
from workbench.ui.panels.branches import BranchesPanel
from workbench.ui.panels.chat_settings import ChatSettingsPanel
from workbench.ui.panels.chats import ChatsPanel
from workbench.ui.panels.compare import ComparePanel
from workbench.ui.panels.console import ConsolePanel
from workbench.ui.panels.curves import CurvesPanel
from workbench.ui.panels.debug.breakpoints import BreakpointsPanel
from workbench.ui.panels.debug.calls import CallsPanel
from workbench.ui.panels.debug.evaluate import EvaluatePanel
from workbench.ui.panels.debug.intervene import IntervenePanel
from workbench.ui.panels.debug.stack import StackPanel
from workbench.ui.panels.debug.variables import VariablesPanel
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.findings import FindingsPanel
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.panels.lens import LensPanel
from workbench.ui.panels.library import LibraryPanel
from workbench.ui.panels.messages import MessagesPanel
from workbench.ui.panels.metrics import MetricsPanel
from workbench.ui.panels.pages import PagesPanel
from workbench.ui.panels.panel import Panel
from workbench.ui.panels.passes import PassesPanel
from workbench.ui.panels.plots import PlotsPanel
from workbench.ui.panels.queues import QueuesPanel
from workbench.ui.panels.recordings import RecordingsPanel
from workbench.ui.panels.request import RequestPanel
from workbench.ui.panels.results import ResultsPanel
from workbench.ui.panels.runs import RunsPanel
from workbench.ui.panels.shared import SharedPanel
from workbench.ui.panels.text import TextPanel
from workbench.ui.panels.timeline import TimelinePanel
from workbench.ui.panels.tokens import TokensPanel
from workbench.ui.panels.why import WhyPanel

PANELS: list[type[Panel]] = [
    LibraryPanel,
    RunsPanel,
    LaunchPanel,
    ConsolePanel,
    TokensPanel,
    DistributionPanel,
    CurvesPanel,
    BranchesPanel,
    WhyPanel,
    AttentionPanel,
    LensPanel,
    ComparePanel,
    TextPanel,
    TimelinePanel,
    QueuesPanel,
    PagesPanel,
    SharedPanel,
    MessagesPanel,
    MetricsPanel,
    FindingsPanel,
    PassesPanel,
    RecordingsPanel,
    PlotsPanel,
    ResultsPanel,
    RequestPanel,
    StackPanel,
    VariablesPanel,
    EvaluatePanel,
    BreakpointsPanel,
    IntervenePanel,
    CallsPanel,
    ChatsPanel,
    ChatSettingsPanel,
]
