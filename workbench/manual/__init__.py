"""The manual that Help shows: the Markdown files of `docs/`, their search, and the page for each topic."""
