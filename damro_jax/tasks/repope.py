"""RePOPE: corrected labels for COCO's POPE, without its ambiguous questions (Neuhaus and Hein, 2025)."""

from collections.abc import Sequence
from dataclasses import dataclass

from damro_jax.support.errors import DamroError
from damro_jax.tasks import downloads
from damro_jax.tasks.base import Question, Splits
from damro_jax.tasks.matching import conflict
from damro_jax.tasks.pope import Pope, load_pope
from damro_jax.tasks.questions import by_id

NAME = "repope"


@dataclass
class Relabelled(Pope):
    title = "POPE relabelled"


@dataclass
class RePope(Pope):
    title = "RePOPE"

    def legend(self) -> str:
        return super().legend() + " Under RePOPE's labels, 42 to 44% of the right answers are yes."


def read_labels(names: Sequence[str]) -> Splits:
    """The files that are named, or RePOPE's own."""
    fetched = [name.lower() for name in map(str, names)] == [NAME]
    return load_pope(
        [downloads.fetch(each) for each in downloads.REPOPE_LABELS] if fetched else names, locate=False
    ).splits


def kind_of(names: Sequence[str]) -> type[Pope]:
    return RePope if all(NAME in str(name).lower().rpartition("/")[2] for name in names) else Relabelled


def corrected(split: str, questions: Sequence[Question], labels: Splits) -> tuple[list[str], int]:
    """Each question's new label, which is empty where it is dropped, and how many labels have no question.

    Every split has the same ids, and copies of POPE differ, so the file must ask the same of the same pictures.
    """
    if not all(question.id is not None and question.image and question.text for question in questions):
        raise DamroError(f"--labels needs each question's id, image and text, and {split} lacks some; add --questions")
    rows = {name: {by_id(row): row for row in listed} for name, listed in labels.items()}
    joined = {name: [(q, found[by_id(q)]) for q in questions if by_id(q) in found] for name, found in rows.items()}
    conflicts = {
        name: [text for q, row in pairs if (text := conflict(row, q))] for name, pairs in joined.items() if pairs
    }
    fitting = [name for name, found in conflicts.items() if not found]
    if not fitting:
        nearest = min(conflicts.values(), key=len, default=["they have no id in common"])
        raise DamroError(f"--labels: no file holds the questions of {split}, which may be another POPE ({nearest[0]})")
    if len(fitting) > 1:
        kinds = [kind for kind in Pope.paper_splits if kind in split.lower()]
        fitting = [name for name in fitting if len(kinds) == 1 and kinds[0] in name.lower()]
    if len(fitting) != 1:
        raise DamroError(f"--labels: several files fit the questions of {split}; name only its own")
    found = rows[fitting[0]]
    return [found[by_id(q)].label if by_id(q) in found else "" for q in questions], len(found) - len(joined[fitting[0]])
