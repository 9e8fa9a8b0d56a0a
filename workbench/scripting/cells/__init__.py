"""Makes a program of a function from a notebook or a script. Only its text is read: it never runs here."""
