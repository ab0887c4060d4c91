"""`check --fix`: edits to the project's source, each tried in a run before it is kept."""
