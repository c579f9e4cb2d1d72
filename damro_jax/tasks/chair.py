"""CHAIR: how often captions name objects that are not in the image (Rohrbach et al., 2018)."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, as_path, digest
from damro_jax.tasks import downloads, published
from damro_jax.tasks.base import (
    IMAGES,
    Answer,
    Answers,
    Column,
    Figures,
    Metrics,
    Option,
    Outcome,
    Question,
    Splits,
    Task,
    percent,
    ratio,
)
from damro_jax.tasks.coco import ImageId, image_id, true_objects
from damro_jax.tasks.mentions import Lexicon, Mention
from damro_jax.tasks.pictures import image_files, known_to_first_release
from damro_jax.tasks.questions import QuestionFiles, question_files, read_splits, report_repeats
from damro_jax.tasks.records import Problems, Record

PROMPTS = {"short": "Generate a short caption of this image.", "detailed": "Please describe this image in detail."}
LOOP_REPEATS = 3
LONG_PHRASE = 10
"""In words. A phrase this long loops wherever it recurs; a shorter one only if nothing comes between."""
SHORT_LOOP = re.compile(rf"(?<!\S)((?:\S+ ){{1,{LONG_PHRASE - 1}}})\1{{{LOOP_REPEATS - 1}}}")
LAST_NUMBER = re.compile(r"(?:.*[_/\\])?0*([0-9]{1,18})(?:\.0|\.[A-Za-z]+)?")


@dataclass
class Chair(Task):
    name = "chair"
    title = "CHAIR"
    about = "hallucinated objects in captions"
    options = (
        Option("questions", "FILE", "the images (default: the paper's 500, or all of another --images)", many=True),
        IMAGES,
        Option("all_images", None, "caption every picture in --images"),
        Option("prompt", "TEXT", "short (the paper's, and the default), detailed, or your own"),
        Option("annotations", "DIR", "COCO's 2014 or 2017 annotations (default: fetch val2014's)", scoring=True),
        Option("objects", "FILE", "instead, a JSON object of image ids and their true objects", scoring=True),
        Option("synonyms", "FILE", "CHAIR's synonym table (default: fetch it)", scoring=True),
        Option("lemmatizer", "NAME", "how CHAIR finds a singular: plurals, or the paper's wordnet", scoring=True),
    )
    paper_splits, paper_table = ("captions",), 3
    defaults_for = "caption"
    columns = (
        Column("chair_s", "CHAIR_s", 1, better=-1),
        Column("chair_i", "CHAIR_i", 1, better=-1),
        Column("recall", "recall", 1),
        Column("mean_length", "words", 1, better=0, top=None),
        Column("cut_off", "unfinished", 1, better=-1),
        Column("looping", "looping", 1, better=-1),
    )
    headline = ("chair_s", "chair_i", "recall")
    gist_name = "sets of hallucinated objects"

    instruction: str = PROMPTS["short"]
    lexicon: Lexicon | None = None
    """None where captions are only written."""
    truth: dict[ImageId, frozenset[str]] = field(default_factory=dict)

    @property
    def scored(self) -> bool:
        return self.lexicon is not None

    def prompt(self, question: Question, family: str) -> str:
        return self.instruction

    def mentions(self, question: Question, answer: Answer) -> list[Mention]:
        return self.lexicon.mentions(answer.text, self.truth[question.id]) if self.lexicon else []

    def findings(self, question: Question, answer: Answer) -> dict[str, Any]:
        """Each word that names an object, the hallucinated ones apart."""
        found: dict[str, Any] = {"image_id": question.id, "caption": answer.text, "hallucinated": [], "correct": []}
        for start, end, name, hallucinated in self.mentions(question, answer):
            entry = {"word": answer.text[start:end], "object": name, "span": [start, end]}
            found["hallucinated" if hallucinated else "correct"].append(entry)
        return found | {"true_objects": sorted(self.truth[question.id])}

    def row(self, question: Question, answer: Answer, model_id: str) -> dict[str, Any]:
        row = {"image_id": question.id, "caption": answer.text, "model_id": model_id, "image": question.image}
        row |= {"prompt": self.instruction, "stop_reason": answer.stop_reason, "tokens": answer.tokens}
        return row | self.findings(question, answer) if self.scored else row

    def recorded_id(self, question: Question) -> Any:
        """Run folders of format 1 have any name's last number here. The digest covers the whole name as well."""
        number = LAST_NUMBER.fullmatch(str(question.id))
        return int(number[1]) if number else question.id

    def outcome(self, question: Question, answer: Answer) -> Outcome:
        false = sorted({mention.object for mention in self.mentions(question, answer) if mention.hallucinated})
        return Outcome(not false, f"hallucinates {', '.join(false) or 'nothing'}")

    def image_key(self, split: str, question: Question) -> Hashable:
        return question.id

    def counts(self, split: str, answers: Sequence[Answer]) -> np.ndarray:
        def count(question: Question, answer: Answer) -> tuple[int, ...]:
            mentions = self.mentions(question, answer)
            false = sum(mention.hallucinated for mention in mentions)
            named = len({mention.object for mention in mentions if not mention.hallucinated})
            present, words = len(self.truth[question.id]), len(answer.text.split())
            return 1, false > 0, len(mentions), false, present, named, words, _is_cut_off(answer), loops(answer.text)

        return np.array([count(*pair) for pair in zip(self.splits[split], answers, strict=True)], float)

    def metrics(self, sums: np.ndarray) -> Metrics:
        counts = np.moveaxis(sums, -1, 0)
        captions, false_captions, mentions, false_mentions, present, named, words, cut, looping = counts
        return {
            "chair_s": percent(false_captions, captions),
            "chair_i": percent(false_mentions, mentions),
            "recall": percent(named, present),
            "mean_length": ratio(words, captions),
            "cut_off": percent(cut, captions),
            "looping": percent(looping, captions),
        }

    def scoring(self) -> dict[str, Any]:
        if not self.lexicon:
            return {}
        return {
            "lemmatizer": self.lexicon.lemmatizer,
            "synonyms": digest(self.lexicon.objects),
            "true_objects": digest({str(image): sorted(objects) for image, objects in self.truth.items()}),
            "synonym_table": self.lexicon.table,
        }

    def legend(self) -> str:
        return (
            f"{len(self.truth)} images; in percent, except words. An unfinished caption met the token limit. "
            "Short or looping captions lower CHAIR."
        )

    def caveats(self, answers: Answers) -> list[str]:
        caveats = []
        if repeats := sum(len(asked) - len(set(map(by_image, asked))) for asked in self.splits.values()):
            caveats.append(f"{repeats} captions are of an image that has one already; all are scored.")
        if any(answer.stop_reason is None for split in answers.values() for answer in split):
            caveats.append("The file gives no stop_reason, so a caption counts as cut off if it ends mid-sentence.")
        return caveats

    def fingerprint(self, split: str) -> str:
        return digest(sorted(str(question.id) for question in self.splits[split]))

    def published(self, family: str, method: str, top_tokens: int = 0) -> Figures:
        values: tuple[float, ...] = ()
        if self.instruction == PROMPTS["short"]:
            values = published.CHAIR[family].get(method, ())
        elif self.instruction == PROMPTS["detailed"]:
            values = published.CHAIR_TOP.get(None if (family, method) == ("llava", "original") else top_tokens, ())
        return {"captions": dict(zip(self.headline, values, strict=False))} if values else {}

    def departures(self, family: str) -> list[str]:
        plurals = self.lexicon and self.lexicon.lemmatizer == "plurals"
        return ["CHAIR looks up plurals; the paper lemmatises with WordNet (--lemmatizer wordnet)."] if plurals else []


def _is_cut_off(answer: Answer) -> bool:
    if answer.stop_reason is None:
        return not answer.text.rstrip().rstrip("\"')*\u201d").endswith((".", "!", "?"))
    return answer.stop_reason.lower() in ("length", "context")


def loops(caption: str) -> bool:
    """Whether the caption repeats itself, which adds true mentions and so lowers CHAIR_i."""
    words = re.findall(r"\w+", caption.lower())
    phrases = Counter(zip(*(words[start:] for start in range(LONG_PHRASE)), strict=False))
    return max(phrases.values(), default=0) >= LOOP_REPEATS or bool(SHORT_LOOP.search(" ".join(words) + " "))


def by_image(question: Question) -> Hashable:
    return question.id


def _listed_image(record: Record) -> Question:
    identity = record.id("image_id")
    image = record.text("image", "file_name") if identity is None or record.key("image", "file_name") else ""
    return Question(record.where, image_id(image if identity is None else identity), image, "")


def read_image_lists(files: QuestionFiles | None, images: PathName | None = None, *, locate: bool = True) -> Chair:
    paths = question_files(files, downloads.CHAIR_IMAGES)
    return Chair(*read_splits(paths, _listed_image, images, locate=locate, unique=by_image))


def _folder_split(pictures: Sequence[Path]) -> Splits:
    questions = [Question(str(path), image_id(path.name), path.name, "", path=str(path)) for path in pictures]
    problems = Problems()
    report_repeats(questions, by_image, problems)
    problems.check()
    return {"captions": questions}


def load_chair(
    questions: QuestionFiles | None = None,
    images: PathName | None = None,
    annotations: PathName | None = None,
    objects: PathName | None = None,
    synonyms: PathName | None = None,
    lemmatizer: str = "plurals",
    prompt: str = "short",
    all_images: bool = False,
    *,
    released_script: bool = False,
    first_release: bool = False,
) -> Chair:
    """The images that `questions` lists. With no list: the paper's 500, or all of a folder that is not val2014."""
    if not prompt.strip():
        raise DamroError(f"--prompt is empty; give {', '.join(PROMPTS)} or your own text")
    if all_images and (questions or not images):
        raise DamroError("--all-images goes with --images, in place of --questions")
    pictures = image_files(as_path(images)) if images and not questions else None
    if pictures and first_release:
        pictures = known_to_first_release(pictures)
    if pictures == []:
        raise DamroError(f"--images {images}: holds no pictures")
    if pictures and (all_images or not any(downloads.COCO_PHOTOGRAPH.fullmatch(path.name) for path in pictures)):
        task = Chair(_folder_split(pictures))
    else:
        task = read_image_lists(questions, images)
    task.instruction = PROMPTS.get(prompt.lower(), prompt)
    # run_chair.py only writes captions, so its command line is not made to wait for annotations.
    if annotations or objects or not released_script:
        task.lexicon = Lexicon(synonyms, lemmatizer)
        listed = [question.id for question in task.questions]
        task.truth = true_objects(listed, task.lexicon, annotations=annotations, objects=objects)
    return task
