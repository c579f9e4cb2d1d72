"""Each measurement runs in a fresh process, so that JAX and PyTorch never share memory or threads."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from damro_jax.support.errors import DamroError


def installed_versions() -> dict[str, str]:
    versions = {}
    for name in ("damro-jax", "jax", "flax", "torch", "transformers"):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def environment() -> dict[str, str]:
    """In which any interpreter runs this clone's code."""
    paths = str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def isolated(name: str, *args: Any, python: str = sys.executable) -> Any:
    """Call `module:function`. `multiprocessing` could not start another environment's interpreter."""
    with tempfile.TemporaryDirectory() as private:
        reply = Path(private, "reply")
        line, call = [python, "-m", "benchmarks.isolation", str(reply)], pickle.dumps((name, args))
        if subprocess.run(line, input=call, env=environment()).returncode:
            raise DamroError(f"{name} failed under {python}")
        result = pickle.loads(reply.read_bytes())
    if isinstance(result, DamroError):
        raise result
    return result


def serve(reply: Path) -> None:
    name, args = pickle.load(sys.stdin.buffer)
    try:
        result = resolve_name(name)(*args)
    except DamroError as error:
        result = error
    reply.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
