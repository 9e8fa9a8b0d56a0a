"""Follows one run of a plain text, and says how it ended."""

from workbench.state.plain_text.passage import Passage, Prompt
from workbench.state.plain_text.spans import editable
from workbench.state.session.run_state import RunState
from workbench.state.spelling import counted


class Attempt:
    def __init__(self, run: RunState, passage: Passage, prompt: Prompt, scores: bool) -> None:
        self.run, self.prompt = run, prompt
        self.scores = scores  # The run generates nothing.
        self.given = 0  # This is the number of the prompt's tokens, once the run has them all.
        self.ending = ""  # This tells the user how the run has ended.
        self._passage, self._text = passage, passage.text

    def update(self) -> bool:
        """Brings the passage up to date. Returns whether its earlier tokens were replaced too."""
        if not self.run.tree.branches:
            return False
        branch = self.run.tree.branches[-1]
        if self.given:
            self._passage.follow(branch.tip)
            return False
        if self.scores:
            given = branch.length * (self.run.status == "finished")
        else:
            given = sum(token.origin == "text" for token in branch.tokens) + len(self.prompt.ids)
        if not 0 < given <= branch.length:
            return False
        self.given = given
        self._passage.begin(self.prompt, branch.tip, given)
        return True

    def finish(self, missed: bool) -> None:
        """With `missed`, a server has dropped tokens on their way here. Only the run's value is then whole."""
        run, passage = self.run, self._passage
        if missed:
            passage.cut(0)
            passage.edit(self._text if self.scores else self._text + editable(run.value or ""))
            self.given, self.ending = 0, "The window fell behind the server, and missed some tokens."
        elif self.scores:
            self.ending = "" if self.given or run.failure else "Stopped."
        elif self.given:
            # A run rewinds the stop token or the stop string that has ended its text.
            passage.cut_off = not any(token.rewound for token in run.tree.branches[-1].tokens)
            if run.status != "finished":
                self.ending = "Cut off by an error." if run.failure else "Stopped."
            elif passage.cut_off:
                self.ending = f"Cut off after {counted(run.tree.generated, 'token')}."
            else:
                self.ending = "The text has ended."
