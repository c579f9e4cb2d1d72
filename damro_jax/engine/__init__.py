"""The engine: `sampling`, `prefill`, `pool` and `loop` run on the device, and the rest on the host."""

from damro_jax.engine.sampling import Observation, Probe

__all__ = ["Observation", "Probe"]
