"""Who does a task's work, and how much work there is. The judge counts a reference as the runner counts a candidate."""
