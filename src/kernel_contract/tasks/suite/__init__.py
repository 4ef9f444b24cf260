"""The built-in tasks, one to a file. A file's whole text goes into the prompt."""
