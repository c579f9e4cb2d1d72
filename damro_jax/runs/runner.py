"""One run from start to end: check, resume and answer."""

import base64
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import starmap
from typing import Any

import numpy as np

from damro_jax.engine.host.checks import CheckedRequests
from damro_jax.inputs.pictures import image_size
from damro_jax.inputs.settings import require
from damro_jax.runs.fingerprints import Fingerprints, differences, method_fingerprint
from damro_jax.runs.folder import IMAGES, OUTPUTS, RunFolder, changes, describe_change
from damro_jax.runs.grid import Methods, Variant, make_variants
from damro_jax.runs.hosts import Hosts
from damro_jax.runs.lazy_model import LazyModel
from damro_jax.runs.work import Entry, Lengths, Work, entry_for
from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, digest, read_json, write_json
from damro_jax.support.progress import progress, remark
from damro_jax.tasks.base import Answers, Task, YesNoTask
from damro_jax.tasks.records import Problems, quoted

DEFAULT_METHODS = ("original", "damro")


class Run:
    """Making one checks everything that can be checked without the model's weights."""

    outputs: tuple[str, ...] = (IMAGES, *OUTPUTS)

    def __init__(
        self,
        model: LazyModel,
        task: Task,
        methods: Methods,
        decoding: dict[str, Any],
        *,
        controls: bool = False,
        expected_only: bool = False,
        lengths: Lengths = None,
    ) -> None:
        if expected_only and not isinstance(task, YesNoTask):
            raise DamroError(f"--expected-only is for yes-or-no tasks, and {task.name} is not one")
        checkpoint = model.checkpoint
        defaults = checkpoint.defaults(task.defaults_for)
        self.model, self.task, self.controls, self.expected_only = model, task, controls, expected_only
        self.variants: list[Variant] = make_variants(
            methods, decoding, defaults, controls=controls, expected_only=expected_only
        )
        family = checkpoint.family.name
        self.work = Work(task, family, len(self.variants), None if expected_only else lengths)
        self.checked = self._check()
        self.settings: dict[str, Any] = {
            "task": task.name,
            "prompt": task.prompt(task.questions[0]._replace(text="{question}"), family),
            "questions": self.work.digest,
            "model": model.settings(),
            "expected_only": expected_only,
            "methods": {variant.name: variant.settings() for variant in self.variants},
            # The journal names a method by its place.
            "method_order": [variant.name for variant in self.variants],
        }

    def fingerprints(self) -> Fingerprints:
        weights = self.model.weights_digest()
        methods = {variant.name: method_fingerprint(self.checked, n) for n, variant in enumerate(self.variants)}
        return {"methods": methods} | ({"weights": weights} if weights else {})

    def _check(self) -> CheckedRequests:
        try:
            return self.model.checkpoint.check(self.work.requests, [variant.decoding for variant in self.variants])
        except DamroError:
            # That check stops at the first broken image, and the user needs all of them.
            problems = Problems()
            problems.each(
                image_size, dict.fromkeys(each for request in self.work.requests for each in request.pictures)
            )
            problems.check()
            raise

    @contextmanager
    def answered(self, out: PathName, hosts: Hosts, batch_size: int | None = None) -> Iterator[dict[str, Answers]]:
        """Every variant's answers, with the folder still locked. Hosts other than the first get none."""
        require("batch_size", batch_size, 1, whole=True)
        with ExitStack() as stack:
            folder = None
            if hosts.index == 0:
                folder = RunFolder(out, self.settings, {"model": self.model.checkpoint.name}, self.outputs)
                self._recall(stack.enter_context(folder))
            done = self._agree(hosts)
            if not done.all():
                about = self.model.environment(hosts.count)
                entries = hosts.gather(self._answer(done, hosts, batch_size))
                if folder:
                    # Weights from the hub are here by now, and can be told apart from others.
                    self._match_fingerprints(folder)
                    folder.describe(**about, batch_size=batch_size)
                    self._keep(entries, folder, done)
            elif folder:
                remark(f"{folder.path} holds every answer already")
            if folder:
                folder.describe(scoring=self.task.scoring())
            yield {variant.name: self.work.answers(n) for n, variant in enumerate(self.variants) if folder}

    def _match_fingerprints(self, folder: RunFolder) -> None:
        recorded, found = folder.record.get("fingerprints", {}), self.fingerprints()
        for difference in differences(recorded, found) if folder.entries else ():
            raise DamroError(f"{folder.path}: holds another run's answers: {difference}; choose another folder")
        if folder.entries and not recorded:
            remark(
                f"{folder.path} is from a release that only sampled the weights and did not record methods' code; "
                "they are taken to be the same, and are checked in full from now on"
            )
        folder.describe(fingerprints=recorded | found)

    def _recall(self, folder: RunFolder) -> None:
        self._match_fingerprints(folder)
        for entry in folder.entries:
            self.work.record(entry)
        # An image may be mended or replaced for as long as nothing has been answered about it.
        if folder.entries and (changed := self.work.changed_images(read_json(folder.path / IMAGES))):
            raise DamroError(
                f"{folder.path}: holds answers about other images ({quoted(changed)}); choose another folder"
            )
        write_json(folder.path / IMAGES, self.work.image_digests)
        sizes = {split: len(asked) for split, asked in self.task.splits.items()}
        folder.describe(data={"files": self.task.files, "images": digest(self.work.image_digests), "questions": sizes})

    def _agree(self, hosts: Hosts) -> np.ndarray:
        """What host 0 has already, once it is clear that this host was asked for the same run."""
        done = self.work.done()
        if hosts.count == 1:
            return done
        mine = self.settings | {"images": digest(self.work.image_digests)}
        my_prints, packed = self.fingerprints(), base64.b64encode(np.packbits(done).tobytes()).decode()
        theirs, their_prints, packed = hosts.broadcast([mine, my_prints, packed])
        for difference in (*starmap(describe_change, changes(theirs, mine)), *differences(their_prints, my_prints)):
            raise DamroError(f"this host's run is not host 0's: {difference}")
        bits = np.unpackbits(np.frombuffer(base64.b64decode(packed), np.uint8), count=done.size)
        return bits.reshape(done.shape).astype(bool)

    def _answer(self, done: np.ndarray, hosts: Hosts, batch_size: int | None) -> Iterator[Entry]:
        wanted = self.work.share(done, hosts.index, hosts.count)
        if wanted == []:
            return
        short, lengths = isinstance(self.task, YesNoTask), self.work.lengths
        model = self.model.loaded
        results = model.answer(self.checked, wanted=wanted, short=short, batch_size=batch_size, lengths=lengths)
        yield from starmap(entry_for, results)

    def _keep(self, entries: Iterator[Entry], folder: RunFolder, done: np.ndarray) -> None:
        with progress(self.task.title, done.size, "answers", int(done.sum())) as bar:
            for entry in entries:
                folder.append(entry)
                self.work.record(entry)
                bar.update()
