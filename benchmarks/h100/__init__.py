"""What a run would cost on an H100, modelled without one. The method is in docs/performance.md.

`rehearsal` runs the real engine on `hollow` arrays, and catches each `program` that it calls. A program is compiled for
the `target`; `hlo` reads the result, `traffic` and `kernels` price it, and `report` adds it up by stage.
"""
