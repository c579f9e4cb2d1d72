"""Any tool's POPE answers, which may hold several splits in one file."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from damro_jax.support.errors import DamroError
from damro_jax.tasks import repope
from damro_jax.tasks.answer_keys import YES_OR_NO, is_our_row, mostly
from damro_jax.tasks.base import Option, Question, Splits, Task
from damro_jax.tasks.matching import Pairs, check_ids, pair_by_content, pair_by_id
from damro_jax.tasks.pope import Pope, load_pope
from damro_jax.tasks.questions import by_id
from damro_jax.tasks.reader import Block, Reader, cannot_assign
from damro_jax.tasks.records import Problems
from damro_jax.tasks.replies import LMMS_EVAL_KEY, AnswerSet, Reply

# LLaVA numbers its three splits from 1, from 10000001 and from 20000001.
LLAVA_STEP = 10_000_000
LLAVA_ID = re.compile(r"(?:[1-9]00)?[0-9]{5}|[0-9]{1,4}")
# POPE's splits share about half of their questions. A block that differs in fewer than this is a faulty copy of one.
NEAR_MISS = 0.1


class PopeReader(Reader):
    answers_help = "a file of one or more splits, or a folder of such files"
    own_options = (
        Option("labels", "FILE", "score POPE answers on corrected labels: `repope` fetches RePOPE's", many=True),
    )
    implied_by = ("questions",)

    @classmethod
    def recognises(cls, answers: AnswerSet) -> bool:
        replies = answers.replies(answers.files[0])
        if is_our_row(replies[0].record):
            return all(reply.record.key("label") and reply.question.label for reply in replies)
        if replies[0].question.label:
            return True
        return mostly(YES_OR_NO.match, [reply.answer.text for reply in replies])

    def read_questions(self, names: Sequence[str]) -> Splits:
        return load_pope(names, locate=False).splits

    def blocks(self, answers: AnswerSet, splits: Splits) -> list[Block]:
        asked = [question for split in splits.values() for question in split]
        blocks, problems = [], Problems()
        for file in answers.files:
            replies = answers.replies(file)
            parts = [replies] if answers.run_task else _split_up(replies, asked)
            for number, part in enumerate(parts, 1):
                if not answers.sibling:
                    check_ids([reply.question for reply in part], problems)
                name = file.stem if len(parts) == 1 else _category(part) or f"block {number}"
                blocks.append(Block(name, file, part))
        problems.check()
        return blocks

    def carried(self, block: Block) -> list[Question] | None:
        if not any(reply.question.label for reply in block.replies):
            return None
        problems = Problems()
        questions = problems.each(Reply.labelled, block.replies)
        problems.check()
        return questions

    def assign(self, splits: Splits, blocks: Sequence[Block]) -> dict[str, Block]:
        """Every split has the same ids, so a block goes by the questions that it asks, or else by its name."""
        if len(splits) == len(blocks) == 1:
            return dict.fromkeys(splits, blocks[0])
        worded = [block for block in blocks if all(reply.question.text for reply in block.replies)]
        pairs = {(split, block): pair_by_id(splits[split], block.replies) for split in splits for block in worded}
        asking = {place for place, found in pairs.items() if found.answered and not found.conflicts}
        known = {block for _, block in asking}
        assigned: dict[str, Block] = {}
        for split, asked in splits.items():
            named = [block for block in blocks if block.name == split] or _of_same_kind(split, blocks)
            whole = [block for block in worded if (split, block) in asking and all(pairs[split, block].replies)]
            found = [block for block in named if (split, block) in asking] or whole
            found = found or [block for block in named if block not in known]
            if len(found) > 1 or (found and found[0] not in known and found[0] in assigned.values()):
                raise cannot_assign(splits if len(found) == 1 else {split: asked}, found)
            if found:
                assigned[split] = found[0]
        # What is left was interrupted, or has a few faults that `pair` will name.
        for block in [block for block in worded if block not in assigned.values()]:
            near = [
                split for split in splits if split not in assigned and _share_wrong(pairs[split, block]) < NEAR_MISS
            ]
            if len(near) == 1:
                assigned[near[0]] = block
        if assigned:
            return assigned
        if pairs and not asking:
            split, block = min(pairs, key=lambda place: _share_wrong(pairs[place]))
            Problems(pairs[split, block].conflicts).check()
        raise cannot_assign(splits, blocks)

    def pair(self, questions: Sequence[Question], block: Block) -> Pairs:
        """Two sets that each carry their own questions may have numbered them differently."""
        by_ids = pair_by_id(questions, block.replies)
        rows = [*questions, *(reply.question for reply in block.replies)]
        if self.given or not all(row.label and row.image and row.text for row in rows):
            return by_ids
        by_content = pair_by_content(questions, block.replies)
        return by_content if by_content.answered > (0 if by_ids.conflicts else by_ids.answered) else by_ids

    def relabel(self, splits: Splits, kept: dict[str, list[int]]) -> tuple[Splits, dict[str, list[int]]]:
        if not self.options.get("labels"):
            return splits, kept
        labels, splits, kept = repope.read_labels(self.options["labels"]), dict(splits), dict(kept)
        for split, places in kept.items():
            old = splits[split]
            new, unasked = repope.corrected(split, old, labels)
            splits[split] = [question._replace(label=label) for question, label in zip(old, new, strict=True)]
            kept[split] = [place for place in places if new[place]]
            if not kept[split]:
                raise DamroError(f"--labels: none of the answered questions of {split} has a label")
            changed, dropped = sum(new[n] != old[n].label for n in kept[split]), len(places) - len(kept[split])
            missing = f" {unasked} labelled questions were not asked." if unasked else ""
            self.notes.append(f"{split}: --labels changes {changed} labels and drops {dropped} questions.{missing}")
        return splits, kept

    def task(self, splits: Splits, replies: Sequence[Mapping[str, list[Reply]]], sets: Sequence[AnswerSet]) -> Task:
        labels = self.options.get("labels")
        task = (repope.kind_of(labels) if labels else Pope)(splits, parser=self.setting("parser", sets, "default"))
        for answers, side in zip(sets, replies, strict=True):
            pairs = [pair for split in splits for pair in zip(splits[split], side[split], strict=True)]
            if all(reply.answer.text.strip() == question.text != "" for question, reply in pairs):
                raise DamroError(f"{answers.path}: holds the questions, not answers to them")
            other = sum(reply.question.label not in ("", question.label) for question, reply in pairs)
            if other and not labels:
                used = "those of --questions" if self.given else "the other side's"
                self.notes.append(f"{other} rows of {answers.path} carry another label; {used} are used.")
        if len(sets) == 1 and not (self.given or labels or sets[0].run_task):
            sizes = ", ".join(f"{len(asked)} in {split}" for split, asked in splits.items())
            self.notes.append(f"Without --questions, nothing shows whether rows are missing. There are {sizes}.")
        if not all(question.image for question in task.questions):
            self.notes.append(
                "The rows name no images, so intervals take each question for one; --questions would mend that."
            )
        return task


def _split_up(replies: list[Reply], asked: Sequence[Question]) -> list[list[Reply]]:
    """The file's splits, each numbered as POPE numbers it."""
    ids = [by_id(reply.question) for reply in replies]
    parts: dict[Hashable, list[Reply]] = defaultdict(list)
    if _in_llava_blocks(ids) and not _in_llava_blocks([by_id(question) for question in asked]):
        for reply, identity in zip(replies, ids, strict=True):
            block, number = divmod(int(str(identity)), LLAVA_STEP)
            parts[block].append(reply._replace(question=reply.question._replace(id=number)))
    elif len(set(ids)) < len(ids) and all(_category([reply]) for reply in replies):
        for reply in replies:
            parts[_category([reply])].append(reply)
    elif all(ids) and replies[0].record.key(LMMS_EVAL_KEY):
        # Its splits follow one another, and each starts again from 1.
        seen: Counter[Hashable] = Counter()
        for reply, identity in zip(replies, ids, strict=True):
            parts[seen[identity]].append(reply)
            seen[identity] += 1
    return list(parts.values()) or [replies]


def _in_llava_blocks(ids: Sequence[Hashable]) -> bool:
    texts = list(map(str, ids))
    return all(map(LLAVA_ID.fullmatch, texts)) and any(int(text) >= LLAVA_STEP for text in texts)


def _category(replies: Sequence[Reply]) -> str | None:
    names = {reply.record.optional_text("category").lower() for reply in replies}
    return names.pop() if len(names) == 1 and names <= set(Pope.paper_splits) else None


def _of_same_kind(split: str, blocks: Sequence[Block]) -> list[Block]:
    """Those that name the same one of random, popular and adversarial."""

    def kinds(name: str) -> list[str]:
        return [kind for kind in Pope.paper_splits if kind in name.lower()]

    wanted = kinds(split)
    return [block for block in blocks if len(wanted) == 1 and kinds(_category(block.replies) or block.name) == wanted]


def _share_wrong(pairs: Pairs) -> float:
    return len(pairs.conflicts) / pairs.answered if pairs.answered else float("inf")
