"""`lmms-eval --model damro`. docs/lmms-eval.md describes it."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any, Self

from lmms_eval.api.instance import GenerationResult, TokenCounts
from lmms_eval.api.model import lmms

from damro_jax import DEFAULT_MODEL
from damro_jax.checkpoint import open_checkpoint
from damro_jax.inputs.requests import Request
from damro_jax.inputs.settings import DeviceOptions, PictureOptions, Sampling, names_of
from damro_jax.integrations.batches import Fetch, batches
from damro_jax.integrations.lmms_tasks import TASK_KINDS, kind_of, request_of, sampling_of
from damro_jax.methods import Decoding, make_decoding
from damro_jax.methods.assignments import only_decoding
from damro_jax.methods.catalog import settings_of
from damro_jax.model import Model, load
from damro_jax.support.errors import DamroError
from damro_jax.support.progress import progress, remark

# Tasks that allow no more tokens than this mostly get a word or two. It changes speed, never answers.
SHORT_ANSWER = 128


class Likelihood(tuple, GenerationResult):
    """The loss and whether the answer is the greedy one. lmms-eval 0.7 would make a string of a plain pair."""

    def __init__(self, pair: tuple[float, bool]) -> None:
        GenerationResult.__init__(self, pair)


class DamroLmms(lmms):
    def __init__(
        self,
        pretrained: str = DEFAULT_MODEL,
        method: Any = "damro",
        defaults: str | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of `load`, `seed`, and the method's own fields."""
        super().__init__()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise DamroError("damro spreads over all of a host's devices by itself; run lmms-eval as one process")
        if defaults not in (None, *TASK_KINDS):
            raise DamroError(f"--model_args: defaults must be one of {', '.join(TASK_KINDS)}, not {defaults!r}")
        if misplaced := sorted(options.keys() & set(names_of(Sampling)) - {"seed"}):
            raise DamroError(f"--model_args: the task decides {misplaced[0]}; change its decoding with --gen_kwargs")

        def take(kind: Any) -> dict[str, Any]:
            return {name: options.pop(name) for name in names_of(kind) if name in options}

        self._devices, pictures = take(DeviceOptions), take(PictureOptions)
        self._chosen, self._asked = only_decoding(method, options), set(options)
        self._kind, self._batch_size = defaults, batch_size
        self._checkpoint = open_checkpoint(str(pretrained), **pictures)
        self._checkpoint.check([], [self._chosen])

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: Any = None) -> Self:
        """Without lmms-eval's --batch_size, which is 1 unless it is given, and its --device: the engine picks both."""
        return super().create_from_arg_string(arg_string)

    @cached_property
    def model(self) -> Model:
        """Loaded once there is a request, so that a mistyped task costs no wait."""
        return load(self._checkpoint, **self._devices)

    def _decoding(self, task: str, **settings: Any) -> Decoding:
        decoding = make_decoding(self._chosen.method, **{"seed": self._chosen.seed} | settings)
        return decoding.with_defaults(self._checkpoint.defaults(self._kind or kind_of(task)))

    def _fetch(self, arguments: Sequence[Any], *, own_messages: bool) -> Request:
        context, _, doc_to_visual, doc_id, task, split = arguments
        try:
            return request_of(context, doc_to_visual, self.task_dict[task][split][doc_id], own_messages=own_messages)
        except DamroError as error:
            raise DamroError(f"{task}, document {doc_id}: {error}") from None

    def _batches(
        self, task: str, decoding: Decoding, fetches: dict[int, Fetch]
    ) -> Iterator[tuple[list[int], list[Request], Any]]:
        """Each with its requests' places among all that were given, and the task's progress bar."""
        fields = ", ".join(f"{name}={value}" for name, value in asdict(decoding.method).items())
        remark(f"{task} runs {decoding.method.name}{f' with {fields}' if fields else ''}")
        places = list(fetches)
        with progress(task, len(places), "requests") as bar:
            for numbers, requests in batches(list(fetches.values())):
                yield [places[number] for number in numbers], requests, bar

    def generate_until(self, requests: Sequence[Any]) -> list[Any]:
        groups: dict[tuple, dict[int, Fetch]] = {}
        repeats: Counter[int] = Counter()
        for place, request in enumerate(requests):
            # A task that wants several samples lists one request several times, and each needs its own draws.
            settings = sampling_of(request.args[1]) | {"seed": self._chosen.seed + repeats[id(request)]}
            repeats[id(request)] += 1
            fetch = partial(self._fetch, request.args, own_messages=True)
            groups.setdefault((request.args[4], *settings.items()), {})[place] = fetch
        answers: list[Any] = [None] * len(requests)
        decodings = {key: self._decoding(key[0], **dict(key[1:])) for key in groups}
        for (task, *_), decoding, fetches in zip(groups, decodings.values(), groups.values(), strict=True):
            short = decoding.max_new_tokens <= SHORT_ANSWER and kind_of(task) != "caption"
            for places, batch, bar in self._batches(task, decoding, fetches):
                for number, _, result in self.model.run(batch, [decoding], short=short, batch_size=self._batch_size):
                    counts = TokenCounts(output_tokens=len(result.token_ids))
                    answers[places[number]] = GenerationResult(result.text, counts)
                    bar.update()
        return answers

    def loglikelihood(self, requests: Sequence[Any]) -> list[Likelihood]:
        """lmms-eval picks the choice with the lowest value, so this gives minus the log-probability."""
        groups: dict[str, dict[int, Fetch]] = {}
        for place, request in enumerate(requests):
            if len(request.args) < 6:
                raise DamroError("acc_mutual_info is not supported: its requests name no document")
            groups.setdefault(request.args[4], {})[place] = partial(self._fetch, request.args, own_messages=False)
        found: list[Any] = [None] * len(requests)
        for task, fetches in groups.items():
            # A cutoff would rule out every choice that has one unlikely token, and leave none to pick.
            uncut = {"beta": 0.0} if "beta" in settings_of(self._chosen.method) - self._asked else {}
            decoding = self._decoding(task, **uncut)
            for places, batch, bar in self._batches(task, decoding, fetches):
                answers = [self._answer(requests[place].args) for place in places]
                options: Any = {"method": decoding.method, "seed": decoding.seed, "batch_size": self._batch_size}
                for place, score in zip(places, self.model.score(batch, None, answers, **options), strict=True):
                    found[place] = Likelihood((-score.logprob, score.is_greedy))
                bar.update(len(places))
        if ruled_out := sum(math.isinf(loss) for loss, _ in found):
            remark(f"the method rules out {ruled_out:,} of {len(found):,} answers, which all tie at an infinite loss")
        return found

    def _answer(self, arguments: Sequence[Any]) -> str:
        """Without the space that lmms-eval puts before a choice: the model's template decides that."""
        _, target, _, doc_id, task, split = arguments
        return str(target(self.task_dict[task][split][doc_id]) if callable(target) else target).lstrip(" ")

    def generate_until_multi_round(self, requests: Sequence[Any]) -> list[Any]:
        raise DamroError("tasks of several rounds are not supported")
