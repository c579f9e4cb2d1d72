"""Starting JAX's backend, so that an accelerator that cannot start is an error and never a slow run on the CPU."""

import logging
import re
from functools import cache
from importlib.metadata import distributions
from logging.handlers import BufferingHandler

import jax

from damro_jax.support.errors import DamroError

ON_THE_CPU = "or set JAX_PLATFORMS=cpu to use the CPU"
CUDA_ADVICE = (
    "check `nvidia-smi`: the `cuda` extra needs driver 580 or later and a GPU newer than the V100, "
    "and the `cuda12` extra driver 525"
)


def use_only_the_cpu() -> None:
    """For work that needs no accelerator. One worker of a TPU slice cannot start its chips without the others."""
    jax.config.update("jax_platforms", "cpu")


def installed_packages() -> set[str]:
    return {re.sub(r"[-_.]+", "-", each.name or "").lower() for each in distributions()}


def _intended_platform() -> str | None:
    """The accelerator that this installation is built for."""
    from jax._src.hardware_utils import has_visible_nvidia_gpu

    packages = installed_packages()
    if "libtpu" in packages:
        return "tpu"
    has_plugin = any(re.fullmatch(r"jax-cuda\d+-plugin", name) for name in packages)
    # The `dev` extra has the plugin for its compiler alone, with none of the libraries that running needs.
    has_libraries = any(name.startswith("nvidia-cudnn") for name in packages)
    return "cuda" if has_plugin and (has_libraries or has_visible_nvidia_gpu()) else None


def _why_not(platform: str, logged: list[logging.LogRecord]) -> str:
    for record in logged:
        if record.exc_info and record.exc_info[1]:
            return str(record.exc_info[1])
    try:
        jax.local_devices(backend=platform)
    except RuntimeError as error:
        if "Unknown backend" not in str(error):
            return str(error)
    return "no driver or device was found"


def _refusal(what: str, cause: str, advice: str = "mend the installation") -> DamroError:
    return DamroError(f"{what} cannot start: {' '.join(cause.split())[:300].rstrip('.')}; {advice}, {ON_THE_CPU}")


@cache
def start_backend() -> str:
    """The platform that JAX computes on: "cpu", "gpu" or "tpu"."""
    # JAX logs a plugin's failure with a traceback, and goes on without the plugin.
    logger, held = logging.getLogger("jax._src.xla_bridge"), BufferingHandler(capacity=1000)
    logger.addHandler(held)
    logger.propagate = False
    try:
        platform = jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # It asserts where the one platform asked for has no device.
        cause = re.sub(r"\((you may need|set JAX_PLATFORMS).*", "", str(error)) or "no driver or device was found"
        raise _refusal(f"JAX's {jax.config.values['jax_platforms'] or 'default'} backend", cause) from None
    finally:
        logger.removeHandler(held)
        logger.propagate = True
    asked_for_cpu = (jax.config.values["jax_platforms"] or "").startswith("cpu")
    if platform == "cpu" and not asked_for_cpu and (intended := _intended_platform()):
        advice = CUDA_ADVICE if intended == "cuda" else "run this on a TPU host that no other process is using"
        raise _refusal(f"JAX is installed for {intended.upper()}, which", _why_not(intended, held.buffer), advice)
    for record in held.buffer:
        if not record.exc_info:
            logger.handle(record)
    return platform
