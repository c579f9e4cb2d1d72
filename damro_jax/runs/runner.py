"""One run from start to end: check, resume and answer."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from damro_jax.engine.host.checks import CheckedRequests
from damro_jax.inputs.pictures import image_size
from damro_jax.inputs.settings import require
from damro_jax.runs.fingerprints import Fingerprints, differences, method_fingerprint
from damro_jax.runs.folder import IMAGES, OUTPUTS, RunFolder, changes, describe_change
from damro_jax.runs.grid import Methods, Variant, make_variants, seed_matters
from damro_jax.runs.growth import GROWING, Growth
from damro_jax.runs.hosts import Hosts
from damro_jax.runs.lazy_model import LazyModel
from damro_jax.runs.variants import GREEDY, StoredVariant, stored_variants
from damro_jax.runs.work import Entry, Lengths, Work, entry_for
from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, digest, read_json, write_json
from damro_jax.support.progress import progress, remark
from damro_jax.tasks.base import Answers, Task, YesNoTask
from damro_jax.tasks.records import Problems, quoted

DEFAULT_METHODS = ("original", "damro")


class Holdings(NamedTuple):
    """Every finished variant in a folder, whichever command asked for it."""

    variants: list[StoredVariant]
    answers: dict[str, Answers]
    controls: bool


class Run:
    """Making one checks everything that can be checked without the model's weights."""

    outputs: tuple[str, ...] = (IMAGES, *OUTPUTS)
    growing: tuple[str, ...] = GROWING
    """The settings that a later command may add to."""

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
    def answered(self, out: PathName, hosts: Hosts, batch_size: int | None = None) -> Iterator[Holdings]:
        """What the folder holds once all is answered, with the folder still locked. Only the first host gets any."""
        require("batch_size", batch_size, 1, whole=True)
        if hosts.index:
            if not (done := self._agree(hosts)).all():
                hosts.gather(self._answer(done, hosts, batch_size))
            yield Holdings([], {}, False)
            return
        with RunFolder(out, self.settings, {"model": self.model.checkpoint.name}, self.outputs, self.growing) as folder:
            unseeded = [each.name for each in self.variants if not seed_matters(each.decoding, self.expected_only)]
            growth = Growth(folder, stored_variants(self.settings["methods"]), unseeded)
            others = self._recall(folder, growth)
            if (done := self._agree(hosts)).all():
                remark(f"{folder.path} holds every answer already")
            else:
                about = self.model.environment(hosts.count)
                entries = hosts.gather(self._answer(done, hosts, batch_size))
                # Weights from the hub are here by now, and can be told apart from others.
                folder.describe(fingerprints=self._matched_fingerprints(folder, growth), **about, batch_size=batch_size)
                self._keep(entries, folder, growth, done)
            answers = others | {variant.name: self.work.answers(n) for n, variant in enumerate(self.variants)}
            variants = [variant for variant in growth.variants if variant.name in answers]
            if unfinished := [variant.name for variant in growth.variants if variant.name not in answers]:
                remark(f"{', '.join(unfinished)}: unfinished, and left out until a command names them again")
            controls = self.controls or folder.record.get("controls") or any(each.method == GREEDY for each in variants)
            folder.describe(scoring=self.task.scoring(), controls=controls)
            yield Holdings(variants, {variant.name: answers[variant.name] for variant in variants}, controls)
            folder.describe(unfinished=unfinished)

    def _matched_fingerprints(self, folder: RunFolder, growth: Growth) -> Fingerprints:
        """The folder's, with this command's added."""
        recorded, found = folder.record.get("fingerprints", {}), self.fingerprints()
        kept = growth.inherited(recorded.get("methods", {}))
        for difference in differences(recorded | {"methods": kept}, found) if folder.entries else ():
            raise DamroError(f"{folder.path}: holds another run's answers: {difference}; choose another folder")
        if folder.entries and not recorded:
            remark(
                f"{folder.path} is from a release that only sampled the weights and did not record methods' code; "
                "they are taken to be the same, and are checked in full from now on"
            )
        return recorded | found | {"methods": kept | found["methods"]}

    def _recall(self, folder: RunFolder, growth: Growth) -> dict[str, Answers]:
        """Takes up the journal, and gives the answers of the finished variants that this command does not name."""
        fingerprints = self._matched_fingerprints(folder, growth)
        # An image may be mended or replaced for as long as nothing has been answered about it.
        if folder.entries and (changed := self.work.changed_images(read_json(folder.path / IMAGES), folder.entries)):
            raise DamroError(
                f"{folder.path}: holds answers about other images ({quoted(changed)}); choose another folder"
            )
        write_json(folder.path / IMAGES, self.work.image_digests)
        sizes = {split: len(asked) for split, asked in self.task.splits.items()}
        data = {"files": self.task.files, "images": digest(self.work.image_digests), "questions": sizes}
        written = set(folder.record["settings"]["methods"]) - set(folder.record.get("unfinished", ()))
        unfinished = [variant.name for variant in growth.variants if variant.name not in written]
        # In one step, and before the journal can name a new place.
        folder.describe(settings=growth.settings(), fingerprints=fingerprints, data=data, unfinished=unfinished)

        places, by_place = growth.places(), defaultdict(list)
        for entry in folder.entries:
            by_place[entry[1]].append(entry)
        for number, variant in enumerate(self.variants):
            for request, _, *fields in by_place[places.pop(variant.name)]:
                self.work.record([request, number, *fields])
        return {name: answers for name, place in places.items() if (answers := self.work.answers_in(by_place[place]))}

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

    def _keep(self, entries: Iterator[Entry], folder: RunFolder, growth: Growth, done: np.ndarray) -> None:
        places = growth.places()
        place_of = [places[variant.name] for variant in self.variants]
        with progress(self.task.title, done.size, "answers", int(done.sum())) as bar:
            for entry in entries:
                folder.append([entry[0], place_of[entry[1]], *entry[2:]])
                self.work.record(entry)
                bar.update()
