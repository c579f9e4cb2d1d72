"""Finding a checkpoint: a folder, or a hub id with an optional `@revision`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from damro_jax.inputs.small_files import SMALL_FILES
from damro_jax.support.errors import DamroError
from damro_jax.support.files import as_path

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")
_NOISE = re.compile(r"\((Request|Amz CF) ID: [^)]*\)")


def _download(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    quiet = patterns is SMALL_FILES and not are_progress_bars_disabled()
    try:
        if quiet:
            disable_progress_bars()
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The HTTP client's errors share no base with the hub's own.
        # The first line is only the status. The rest says whether the id is mistyped, or gated and how to get in.
        reason = " ".join(_NOISE.sub("", str(error)).split()) or type(error).__name__
        raise DamroError(
            f"{repository} is not a folder here, and could not be fetched from the hub: {reason}"
        ) from None
    finally:
        if quiet:
            enable_progress_bars()


@dataclass(frozen=True)
class Location:
    folder: Path
    repository: str | None = None

    @classmethod
    def find(cls, name: str) -> "Location":
        """Fetches the small files alone, so that bad input is refused before any weights are downloaded."""
        path = as_path(name)
        if path.is_dir():
            return cls(path.resolve())
        hub_id = _HUB_ID.fullmatch(name)
        if not hub_id or path.exists():
            raise DamroError(f"{name} is neither a checkpoint folder nor a hub id")
        return cls(_download(hub_id[1], hub_id[2], SMALL_FILES), hub_id[1])

    def fetch(self, patterns: Sequence[str]) -> None:
        if self.repository:
            # A snapshot's folder is named after its commit.
            _download(self.repository, self.folder.name, patterns)
