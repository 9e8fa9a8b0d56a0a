"""The debugger: moving a run through the present and the past, and what the editor shows of that."""
