"""The command line. `main` reads the arguments, and each other module is a command or a part of one."""
