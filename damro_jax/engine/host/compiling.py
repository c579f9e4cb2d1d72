"""Keeping compiled programs between runs, and saying so while new ones compile."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from damro_jax.support.paths import cache_dir

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
FIRST_NOTICE_SECONDS = 3.0
LATER_NOTICE_SECONDS = 15.0


def cache_programs() -> None:
    """In our own folder, unless the user has set up JAX's cache."""
    _replace_damaged_entries()
    if not jax.config.values["jax_compilation_cache_dir"]:
        from jax.experimental.compilation_cache import compilation_cache

        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "compiled"))
        # Most of ours are small, and together they decide how soon the first token comes.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # JAX decides whether there is a cache at its first compile, which may have happened.
        compilation_cache.reset_cache()
        _write_on_every_host()


@cache
def _replace_damaged_entries() -> None:
    """JAX never overwrites an entry, so one that a kill cut short would warn and compile again on every run."""
    from jax._src import compilation_cache

    read = compilation_cache.get_executable_and_time

    def read_or_remove(key: str, *args: Any, **keywords: Any) -> Any:
        try:
            return read(key, *args, **keywords)
        except Exception:
            entry = Path(jax.config.values["jax_compilation_cache_dir"], f"{key}-cache")
            with contextlib.suppress(OSError):
                entry.unlink()
                return None, None
            raise

    compilation_cache.get_executable_and_time = read_or_remove  # type: ignore[assignment]


@cache
def _write_on_every_host() -> None:
    """JAX writes from host 0 alone, for programs that span hosts. Ours each run on one host, which has its own disk."""
    from jax._src import compilation_cache, compiler

    write = compiler._cache_write

    def write_here(key: str, seconds: float, name: str, backend: Any, program: Any) -> None:
        if backend.process_index() == 0:
            return write(key, seconds, name, backend, program)
        with contextlib.suppress(OSError):
            compilation_cache.put_executable_and_time(key, name, program, backend, int(seconds))

    compiler._cache_write = write_here  # type: ignore[assignment]


class CompileNotices:
    """Reports now and then how long a run has spent compiling, so that it is not taken for a hang."""

    _current = threading.local()

    def __init__(self) -> None:
        self._spent, self._due, self._started = 0.0, FIRST_NOTICE_SECONDS, 0.0
        self._finished = threading.Event()
        self._listen()

    def during[T](self, steps: Iterator[T]) -> Iterator[T]:
        """What the caller compiles between two steps is not ours to report."""
        while True:
            self._current.notices = self
            try:
                step = next(steps)
            except StopIteration:
                return
            finally:
                self._current.notices = None
            yield step

    @classmethod
    @cache
    def _listen(cls) -> None:
        def listener(action: Any) -> Any:
            def on_event(event: str, *_: Any, **__: Any) -> None:
                if event == COMPILE_EVENT and (notices := getattr(cls._current, "notices", None)):
                    action(notices)

            return on_event

        jax.monitoring.register_scalar_listener(listener(cls._begin))
        jax.monitoring.register_event_duration_secs_listener(listener(cls._end))

    def _begin(self) -> None:
        self._started, self._finished = time.monotonic(), threading.Event()
        threading.Thread(target=self._report_until, args=(self._finished,), daemon=True).start()

    def _end(self) -> None:
        self._spent += time.monotonic() - self._started
        self._finished.set()

    def _report_until(self, finished: threading.Event) -> None:
        origin = self._started - self._spent
        while not finished.wait(origin + self._due - time.monotonic()):
            message = f"Compiling for this device, {self._due:.0f} s so far; later runs reuse the programs"
            self._due += LATER_NOTICE_SECONDS
            tqdm.write(message, file=sys.stderr)
