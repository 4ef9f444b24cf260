"""Check a plain function or module against another, by writing them out as a task and a candidate."""
