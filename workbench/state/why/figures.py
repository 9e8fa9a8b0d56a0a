"""Describes a study's results as a figure for the page."""

import itertools

from workbench.figures.data import ColourBar, ColouredText, Figure, HeatMap, Passage, Span
from workbench.state.spelling import figure
from workbench.state.why.study import Study
from workbench.state.why.subject import text_of


def figure_of(study: Study) -> Figure:
    plan, baseline, limit = study.plan, f"baseline {figure(study.baseline, 3)}", study.limit or 1
    colours = ColourBar(f"Change in {plan.question.measure}, nats", "signed", -limit, limit)
    if parts := study.map:
        deed = "patched from a second prompt" if plan.second else "set to zero"
        labels = study.column_labels(), list(map(str, study.layers))
        title = f"{parts.name}, {deed} ({baseline})"
        return [HeatMap(study.changes.copy(), parts.across, "Layer", colours, *labels, title, rising=True)]
    prompt, values = plan.subject.prompt, dict(zip(plan.spans, study.changes[0].tolist(), strict=True))
    spans = []
    for low, high in itertools.pairwise(sorted({0, len(prompt), *itertools.chain(*plan.spans)})):
        template = any(token.kind == "template" for token in prompt[low:high])
        spans.append(
            Span(text_of(prompt[low:high]), values.get((low, high)), "template" if template else "plain")
        )
    spans.append(Span(text_of(plan.subject.answer), None, "selected"))
    return [ColouredText([Passage(spans)], colours, f"Each {plan.question.parts} left out ({baseline})")]
