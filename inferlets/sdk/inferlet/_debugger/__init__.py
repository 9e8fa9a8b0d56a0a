"""The debugger's part inside the sandbox. `engine/debug` is the other end."""
