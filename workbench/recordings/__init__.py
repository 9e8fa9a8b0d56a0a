"""Events on disk. docs/recordings.md gives the format. Free of Qt."""
