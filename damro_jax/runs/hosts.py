"""Several hosts on one evaluation. Each answers its own images, and host 0 alone keeps the folder.

They talk through the key-value store of `jax.distributed`, so that no host's devices ever wait for another's.
"""

import json
import os
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, Self

from damro_jax.support.errors import DamroError

POLL_SECONDS = 0.1
_runs = count()


def _alone_on_its_host() -> bool:
    """Whether Slurm or Open MPI started one task on each host, and the user has not chosen its devices."""
    setting = os.environ.get
    under_slurm = setting("SLURM_NTASKS") is not None and setting("SLURM_NTASKS") == setting("SLURM_STEP_NUM_NODES")
    local_tasks = setting("OMPI_COMM_WORLD_LOCAL_SIZE")
    return not setting("JAX_LOCAL_DEVICE_IDS") and (local_tasks == "1" if local_tasks else under_slurm)


def join(
    distributed: bool, coordinator: str | None = None, processes: int | None = None, process: int | None = None
) -> "Hosts":
    """Call before any other use of JAX. Without an address it finds the cluster, as on a TPU slice or Slurm."""
    if (coordinator, processes, process) != (None, None, None):
        if not distributed or coordinator is None or processes is None or process is None:
            raise DamroError("--coordinator, --num-processes and --process-id go together, and with --distributed")
        if not coordinator.rpartition(":")[2].isdigit() or ":" not in coordinator:
            raise DamroError(f"--coordinator must be HOST:PORT, not {coordinator!r}")
    if not distributed:
        return Hosts()
    import jax

    from damro_jax.engine.host.backend import start_backend

    # JAX would listen on every interface, though only this machine can use such an address.
    local = coordinator is not None and coordinator.startswith(("127.", "localhost:", "[::1]:"))
    try:
        if not jax.distributed.is_initialized():
            # The service takes SIGTERM for a notice to save soon. Our answers are saved as they come.
            jax.config.update("jax_enable_preemption_service", False)
            jax.distributed.initialize(
                coordinator,
                processes,
                process,
                # JAX would give each of a cluster's tasks one GPU. An empty list hides none.
                local_device_ids=[] if _alone_on_its_host() else None,
                cluster_detection_method="deactivate" if coordinator else None,
                coordinator_bind_address=coordinator if local else None,
            )
        # Starting the backend waits for every host, so it must come before anything that one host alone could fail at.
        start_backend()
    except (ValueError, RuntimeError) as error:
        hint = "" if coordinator else "; outside a known cluster, give --coordinator, --num-processes and --process-id"
        raise DamroError(f"--distributed: {str(error).splitlines()[0].rstrip('.')}{hint}") from None
    return Cluster()


class Hosts:
    """A host on its own."""

    index = 0
    count = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        pass

    def broadcast(self, value: Any) -> Any:
        """Host 0's JSON value."""
        return value

    def gather(self, entries: Iterable[Any]) -> Iterator[Any]:
        """On host 0, every host's entries as they come. Elsewhere, none."""
        return iter(entries)


class Cluster(Hosts):
    """A failure inside the `with` block of any host ends all of them, with its message."""

    def __init__(self) -> None:
        # JAX has no public name for the store; Orbax reaches it this way too.
        from jax._src.distributed import global_state

        self.index, self.count = global_state.process_id, global_state.num_processes
        self._store: Any = global_state.client
        self._root = f"damro/{next(_runs)}"
        self._sent, self._broadcasts = count(), count()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if error is None:
            # A host that left early would wait at JAX's shutdown barrier, which gives up after five minutes.
            self.broadcast("finished")
        else:
            self._post("failures", f"host {self.index}: {str(error) or type(error).__name__}")

    def broadcast(self, value: Any) -> Any:
        topic = f"broadcast-{next(self._broadcasts)}"
        if self.index == 0:
            self._post(topic, value)
            return value
        while not (found := self._read(topic)):
            time.sleep(POLL_SECONDS)
        return json.loads(found[0][1])

    def gather(self, entries: Iterable[Any]) -> Iterator[Any]:
        return self._receive(entries) if self.index == 0 else self._send(entries)

    def _send(self, entries: Iterable[Any]) -> Iterator[Any]:
        batch, last = [], time.monotonic()
        for entry in entries:
            batch.append(entry)
            if time.monotonic() - last > POLL_SECONDS:
                self._post("entries", {"entries": batch, "last": False})
                self._raise_failures()
                batch, last = [], time.monotonic()
        self._post("entries", {"entries": batch, "last": True})
        return iter(())

    def _receive(self, entries: Iterable[Any]) -> Iterator[Any]:
        working, last = self.count - 1, time.monotonic()

        def received() -> Iterator[Any]:
            nonlocal working
            for key, text in self._store.key_value_dir_get(f"{self._root}/entries/"):
                self._store.key_value_delete(key)
                message = json.loads(text)
                working -= message["last"]
                yield from message["entries"]
            self._raise_failures()

        for entry in entries:
            yield entry
            if time.monotonic() - last > POLL_SECONDS:
                yield from received()
                last = time.monotonic()
        while working:
            time.sleep(POLL_SECONDS)
            yield from received()

    def _post(self, topic: str, value: Any) -> None:
        self._store.key_value_set(f"{self._root}/{topic}/{self.index}-{next(self._sent)}", json.dumps(value))

    def _read(self, topic: str) -> list[tuple[str, str]]:
        self._raise_failures()
        return self._store.key_value_dir_get(f"{self._root}/{topic}/")

    def _raise_failures(self) -> None:
        if failures := self._store.key_value_dir_get(f"{self._root}/failures/"):
            raise DamroError(min((json.loads(text) for _, text in failures), key=len))
