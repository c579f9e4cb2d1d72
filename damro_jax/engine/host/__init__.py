"""The Python side of the engine: jobs, the memory plan and the scheduler."""
