"""Running a model over a task: the grid of methods, the run folder and several hosts."""
