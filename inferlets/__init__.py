"""The example inferlets, and in `sdk/` the package that they import. Both run only in the sandbox."""
