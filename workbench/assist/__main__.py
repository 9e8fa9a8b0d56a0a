"""Answers questions from stdin until it closes."""

import pickle
import shutil
import sys
from pathlib import Path

import msgspec

from workbench.assist.messages import Answer, Question
from workbench.assist.modules import Modules, jedi_cache
from workbench.assist.problems import find_problems


def _try(question: Question, modules: Modules) -> Answer:
    try:
        modules.follow(question.path, question.unsaved)
        if question.about == "problems":
            return Answer(problems=find_problems(question.source, modules))
        from workbench.assist.analysis import answer  # The first check need not wait for jedi to load.

        return answer(question, modules)
    except (pickle.UnpicklingError, EOFError):  # a process was ended while it wrote to the cache
        shutil.rmtree(jedi_cache(), ignore_errors=True)
    except Exception:  # jedi trips over some half-written code, and the next key asks again
        pass
    return Answer()


def main() -> None:
    modules = Modules(Path(sys.argv[1]))
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    try:
        for line in sys.stdin.buffer:
            answer = _try(msgspec.json.decode(line, type=Question), modules)
            replies.write(msgspec.json.encode(answer) + b"\n")
            replies.flush()
    finally:  # The window has crashed, or it would have ended this process and removed the folder itself.
        shutil.rmtree(modules.scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
