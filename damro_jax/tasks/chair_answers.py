"""Any tool's captions."""

from collections.abc import Mapping, Sequence
from functools import partial

from damro_jax.support.errors import DamroError
from damro_jax.support.files import digest
from damro_jax.tasks.answer_keys import holds_prompts
from damro_jax.tasks.base import Option, Question, Splits, Task
from damro_jax.tasks.chair import Chair, by_image, read_image_lists
from damro_jax.tasks.coco import ImageId, image_id, true_objects
from damro_jax.tasks.matching import Pairs, pair_by_keys
from damro_jax.tasks.mentions import Lexicon
from damro_jax.tasks.questions import report_repeats
from damro_jax.tasks.reader import Block, Reader
from damro_jax.tasks.records import Problems
from damro_jax.tasks.replies import IMAGE_KEYS, AnswerSet, Reply

ID_KEYS = ("image_id", *IMAGE_KEYS)


class ChairReader(Reader):
    answers_help = "rows of `image_id` and `caption`"
    questions_help = "a list of the images to score; each must have one caption"
    findings_option = Option("per_caption", "FILE", "write each caption's hallucinated words, as JSON lines")
    implied_by = ("annotations", "objects", "synonyms", "lemmatizer")

    @classmethod
    def recognises(cls, answers: AnswerSet) -> bool:
        first = answers.replies(answers.files[0])[0]
        has_question = first.record.key("question_id", "question") or first.question.label
        return first.key == "caption" or bool(first.record.key("image_id") and not has_question)

    def read_questions(self, names: Sequence[str]) -> Splits:
        return read_image_lists(names, locate=False).splits

    def blocks(self, answers: AnswerSet, splits: Splits) -> list[Block]:
        blocks, problems = super().blocks(answers, splits), Problems()
        for block in blocks:
            # LLaVA's scripts write no image, so their users put its id in the question's place.
            by_question = not any(reply.record.key(*ID_KEYS) for reply in block.replies)
            if by_question:
                self.notes.append(f"{block.path} names no images, so question_id is taken for the image's id.")
            keys = ("question_id",) if by_question else ID_KEYS
            block.replies = problems.each(partial(_identified, keys=keys), block.replies)
        problems.check()
        return blocks

    def carried(self, block: Block) -> list[Question]:
        return [reply.question._replace(text="", label="") for reply in block.replies]

    def pair(self, questions: Sequence[Question], block: Block) -> Pairs:
        problems = Problems()
        if self.given:
            report_repeats([reply.question for reply in block.replies], by_image, problems)
        return Pairs(pair_by_keys(questions, block.replies, by_image).replies, problems.found)

    def task(self, splits: Splits, replies: Sequence[Mapping[str, list[Reply]]], sets: Sequence[AnswerSet]) -> Task:
        lexicon = self._lexicon(sets)
        rows = [[reply for split in side.values() for reply in split] for side in replies]
        for answers, side in zip(sets, rows, strict=True):
            # A prompt in any wording: always the same, under a key that may hold one, and about no object.
            first = side[0]
            may_be_prompt = first.key == "text" and not first.question.text and not answers.answer_key
            always = len(side) > 1 and len({reply.answer.text for reply in side}) == 1
            if may_be_prompt and always and not lexicon.mentions(first.answer.text):
                raise holds_prompts(answers.path, first.answer.text)
        task = Chair(splits, lexicon=lexicon)
        images = [question.id for question in task.questions]
        named = {name: self.options[name] for name in ("annotations", "objects") if self.options.get(name)}
        carried = {} if named else self._carried_truth([reply for side in rows for reply in side])
        task.truth = carried if carried.keys() >= set(images) else true_objects(images, lexicon, **named)
        return task

    def _lexicon(self, sets: Sequence[AnswerSet]) -> Lexicon:
        """From --synonyms, or else the table that a run was scored with."""
        lemmatizer = self.setting("lemmatizer", sets, "plurals")
        runs = [answers for answers in sets if "synonyms" in answers.run_scoring]
        given, recorded = self.options.get("synonyms"), runs[0].run_scoring.get("synonym_table") if runs else None
        lexicon = Lexicon(given or recorded, lemmatizer)
        for run in runs:
            as_in_run = lexicon.known_to(run.run_scoring["lemmatizer"])
            if digest(as_in_run) == run.run_scoring["synonyms"]:
                continue
            if run is runs[0] and not given:
                raise DamroError(f"{run.path}: was scored with its own synonym table; name it with --synonyms")
            self.notes.append(f"{run.path} was scored with another synonym table than the one used here.")
        return lexicon

    def _carried_truth(self, replies: Sequence[Reply]) -> dict[ImageId, frozenset[str]]:
        """Our own rows hold their image's true objects."""
        truth: dict[ImageId, frozenset[str]] = {}
        for reply in replies:
            names = reply.record.fields.get("true_objects")
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                continue
            if truth.setdefault(reply.question.id, frozenset(names)) != frozenset(names):
                self.notes.append("The rows disagree on some images' true objects; the first that are given are used.")
        return truth


def _identified(reply: Reply, keys: Sequence[str]) -> Reply:
    """With the image's id as its question's."""
    identity = reply.record.id(*keys)
    if identity is None:
        raise DamroError(f"{reply.question.where}: no 'image_id' or 'image'")
    return reply._replace(question=reply.question._replace(id=image_id(identity)))
