"""The only code that touches wasmtime. No pointer leaves this package."""
