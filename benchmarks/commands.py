"""The workloads that time whole commands, from the shell's side, and loading."""

import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.inputs import caption_job, chair_files, conversation_job, image_name, usual_photos
from benchmarks.isolation import environment
from benchmarks.report import Figure, Outcome
from benchmarks.subjects import SMOLVLM
from benchmarks.timing import Timing
from benchmarks.varied import chat
from benchmarks.vocabulary import OBJECTS
from damro_jax.attention_maps.consistency import PROMPT
from damro_jax.cli import COMMANDS
from damro_jax.inputs.settings import Sampling
from damro_jax.support.errors import DamroError
from damro_jax.support.files import json_lines, write_file, write_json
from damro_jax.tasks.base import Answer, Question
from damro_jax.tasks.pope import Pope

CAPTIONS = 5000
METHODS = ("original", "damro", "vcd", "m3id", "pai", "vista", "dola", "deco", "icd", "outliers-only")
IMAGES, QUESTIONS_AN_IMAGE = 500, 6


def command(bench: Bench, name: str, *flags: str, **options: Any) -> float:
    """Seconds until the command ends; for `generate`, its first token. Each workload has its own compile cache."""
    words = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", str(value))]
    variables = environment() | {"DAMRO_CACHE": str(bench.scratch / f"{bench.workload}-cache")}
    line, start = [bench.python, "-m", "damro_jax", name, *flags, *words], time.perf_counter()
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(line, stdout=subprocess.PIPE, stderr=errors, env=variables) as process,
    ):
        assert process.stdout
        process.stdout.read(1)
        printed = time.perf_counter()
        process.communicate()
        if process.returncode:
            errors.seek(0)
            raise DamroError(f"damro {name} failed: {errors.read().decode(errors='replace').strip()}")
    return (printed if name == "generate" and "--help" not in flags else time.perf_counter()) - start


def cold_and_warm(bench: Bench, name: str, work: str, measure: Callable[[], float], repeats: int = 1) -> Timing:
    cold = measure()
    return Timing(name, work, median(measure() for _ in range(bench.options.repeats or repeats)), cold)


def smolvlm(bench: Bench) -> dict[str, str]:
    return {"model": SMOLVLM, "dtype": bench.subject("smolvlm").dtype}


def one_picture(bench: Bench) -> dict[str, Any]:
    ((image, prompt),) = conversation_job(bench.scratch, 1).requests
    return smolvlm(bench) | {"image": image, "prompt": prompt}


def startup(bench: Bench) -> Outcome:
    helps = [cold_and_warm(bench, name, "--help", partial(command, bench, name, "--help"), 3) for name in COMMANDS]
    slowest = max(helps, key=lambda timing: timing.warm)
    generate = partial(command, bench, "generate", "--no-tiles", max_new_tokens=32)
    first = cold_and_warm(bench, "generate", "to the first token", partial(generate, **one_picture(bench)), 2)
    write_json(messages := bench.scratch / "chat.json", chat(0, usual_photos(bench.scratch, 2), turns=4))
    chatting = partial(generate, messages=messages, **smolvlm(bench))
    in_chat = cold_and_warm(bench, "generate --messages", "4 turns and 2 images, to the first token", chatting, 2)
    figures = [
        Figure("the slowest --help", slowest.warm, "s", at_most=0.3),
        Figure("first token, on a warm cache", first.warm, "s", at_most=8),
    ]
    return Outcome(str(bench.subject("smolvlm")), [slowest, first, in_chat], figures)


def loading(bench: Bench) -> Outcome:
    subject, copy = bench.subject("llava"), bench.scratch / "orbax"
    nbytes = bench.call("loading:write_weights", subject)
    timings = [
        bench.call("loading:time_reading", subject.source, bench.repeats),
        bench.call("loading:time_loading", "load safetensors", subject.source, subject.dtype, bench.repeats),
        bench.call("loading:time_converting", subject.source, copy, bench.repeats),
        bench.call("loading:time_loading", "load Orbax", copy, subject.dtype, bench.repeats),
    ]
    figures = []
    for timing in timings:
        figures.append(Figure(f"{timing.name}, from the disk", nbytes / timing.cold / 1e9, "GB/s"))
        figures.append(Figure("  from the page cache", nbytes / timing.warm / 1e9, "GB/s"))
        if timing.peak_bytes:
            figures.append(
                Figure("  host memory over the weights", (timing.peak_bytes - nbytes) / 1e9, "GB", at_most=3)
            )
    figures.append(Figure("Orbax over safetensors", timings[1].warm / timings[3].warm, "of the rate", at_least=0.5))
    return Outcome(f"{subject}; {nbytes / 1e9:.1f} GB; cold runs start with the files out of memory", timings, figures)


def scoring(bench: Bench) -> Outcome:
    random, answers = np.random.default_rng(0), bench.scratch / "captions.jsonl"
    sentence = "In the picture there is a {} that stands close to some {}s, under a bright light. "
    captions = ("".join(sentence.format(*random.choice(OBJECTS, 2)) for _ in range(6)) for _ in range(CAPTIONS))
    write_file(answers, json_lines({"image_id": n, "caption": caption} for n, caption in enumerate(captions, 1)))
    score = partial(command, bench, "score", "chair", answers=answers, **chair_files(bench.scratch, CAPTIONS))
    timing = cold_and_warm(bench, "score chair", f"{CAPTIONS} captions of 100 words", score, 3)
    return Outcome("the whole command, with intervals", [timing], [Figure("warm", timing.warm, "s", at_most=2)])


def write_pope_run(folder: Path) -> None:
    """A finished run of POPE's size, with random answers. No command below needs a model."""
    random, splits = np.random.default_rng(0), dict[str, list[Question]]()
    for split in Pope.paper_splits:
        splits[split] = []
        for number in range(IMAGES * QUESTIONS_AN_IMAGE):
            text, label = f"Is there a {random.choice(OBJECTS)} in the image?", "no" if number % 2 else "yes"
            image = image_name(number // QUESTIONS_AN_IMAGE)
            splits[split].append(Question("", number + 1, image, text, label, {"label": label}))
    task = Pope(splits)
    for method in METHODS:
        answers = {}
        for split, asked in splits.items():
            says_yes = task.positives(split) == (random.random(len(asked)) < 0.85)
            answers[split] = [Answer("Yes" if yes else "No", "eos", 2) for yes in says_yes]
        for name, text in task.answer_files(answers, "model").items():
            write_file(folder / "answers" / method / name, text)
    methods = {name: {"method": name} | asdict(Sampling()) for name in METHODS}
    settings = {"task": task.name, "prompt": "{question}", "questions": "", "model": {"as_released": False}}
    data = {"questions": {split: len(asked) for split, asked in splits.items()}}
    record = {"format": 1, "model": "model", "settings": settings | {"methods": methods}, "data": data}
    write_json(folder / "run.json", record)
    write_json(folder / "images.json", [])


def tables(bench: Bench) -> Outcome:
    write_pope_run(run := bench.scratch / "pope-run")
    work = f"{len(METHODS)} methods on {3 * IMAGES * QUESTIONS_AN_IMAGE:,} questions"
    lines = [("table", str(run)), ("compare", str(run)), ("score", "pope", "--answers", str(run))]
    timings = [cold_and_warm(bench, line[0], work, partial(command, bench, *line), 3) for line in lines]
    timings.append(bench.call("calls:time_table", run, work, bench.options.repeats or 3))
    figures = [Figure(timing.name, timing.warm, "s", at_most=5) for timing in timings]
    return Outcome("whole commands, with intervals", timings, figures)


def study(bench: Bench) -> Outcome:
    job = caption_job(bench.scratch, images := bench.size("images", cpu=8, accelerator=500))
    tokens = bench.size("tokens", cpu=48, accelerator=256)
    options = smolvlm(bench) | job.data | {"method": "original", "prompt": PROMPT, "max_new_tokens": tokens}

    def caption(*words: str) -> float:
        with tempfile.TemporaryDirectory() as out:
            return command(bench, *words, "--no-tiles", out=out, **options)

    work = f"{images} images, up to {tokens} tokens"
    plain = cold_and_warm(bench, "evaluate chair", work, partial(caption, "evaluate", "chair"))
    probed = cold_and_warm(bench, "study", work, partial(caption, "study"))
    figure = Figure("study over plain captioning", probed.warm / plain.warm, "x", at_most=1.5)
    return Outcome(f"{bench.subject('smolvlm')}; whole commands", [plain, probed], [figure])


def inspect(bench: Bench) -> Outcome:
    page, tokens = bench.scratch / "report.html", bench.size("tokens", cpu=128, accelerator=256)
    call = partial(command, bench, "inspect", "--no-tiles", out=page, max_new_tokens=tokens, **one_picture(bench))
    timing = cold_and_warm(bench, "inspect", f"2 answers of up to {tokens} tokens", call)
    figures = [Figure("warm", timing.warm, "s"), Figure("page", page.stat().st_size / 1e6, "MB")]
    return Outcome(f"{bench.subject('smolvlm')}; the whole command", [timing], figures)
