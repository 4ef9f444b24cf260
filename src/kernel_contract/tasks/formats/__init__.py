"""Other formats of a task. Each is written out as a problem file's source, which is all that a judge reads."""
