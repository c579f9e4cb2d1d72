"""The workloads that generate, with their sizes and targets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from benchmarks.bench import Bench, Targets
from benchmarks.inputs import CAPTION_TOKENS, ONE_WORD, Job, caption_job, conversation_job, pope_job, usual_photos
from benchmarks.report import Figure, Outcome
from benchmarks.subjects import thin_subject
from benchmarks.varied import custom_job, mme_job
from damro_jax.cli.options import METHOD_NAMES

ORIGINAL = {"method": "original"}
POPE_COST_LIMITS = {"pai": 1.15, "dola": 1.15, "deco": 1.15, "icd": 1.8}


def questions(bench: Bench, family: str, images: int) -> Job:
    suffix = " Please answer yes or no." if family == "smolvlm" else ONE_WORD
    return pope_job(bench.scratch, images, suffix, bench.options.pope)


def pictures_to_caption(bench: Bench, cpu_images: int) -> Job:
    images = bench.size("images", cpu=cpu_images, accelerator=500)
    return caption_job(bench.scratch, images, bench.options.tokens or CAPTION_TOKENS)


def conversation(bench: Bench, family: str = "llava", form: str | None = None) -> Outcome:
    """`form` is "int8", or "tiled" for SmolVLM."""
    subject = replace(bench.subject(family), tiled=form == "tiled")
    tokens = bench.size("tokens", cpu=256 if family == "smolvlm" else 128, accelerator=256)
    job = replace(conversation_job(bench.scratch, tokens), streamed=True)
    subject, unquantized = replace(subject, quantize="int8" if form == "int8" else None), subject
    (ours,) = bench.ours(subject, job)
    baselines = bench.baselines(unquantized, job, {"released": 1, "tuned": 1})
    milliseconds, targets = {
        ("llava", None): (5.5, Targets(cpu={"tuned": 1.4, "released": 1.7}, gpu={"tuned": 1.2})),
        ("llava", "int8"): (3.2, Targets(gpu={"tuned": 2})),
        ("smolvlm", None): (None, Targets(cpu={"released": 2})),
    }.get((family, form), (None, Targets()))
    assert ours.engine and ours.first_result
    step = (ours.engine - ours.first_result) / (tokens - 1)
    cpu_step = 18 if bench.on_cpu and (family, form) == ("smolvlm", None) else None
    cpu_share = 65 if bench.on_cpu and (family, form) == ("llava", None) else None
    figures = [
        Figure("time a token", 1e3 * ours.warm / tokens, "ms", at_most=bench.on_h100(milliseconds)),
        Figure("  the first", ours.first_result, "s"),
        Figure("  after the first", 1e3 * step, "ms", at_most=cpu_step),
        Figure("weights read", subject.step_bytes / step / 1e9, "GB/s"),
        Figure("  of the ceiling", 100 * subject.step_bytes / step / bench.ceilings["bandwidth"], "%", cpu_share),
        *bench.speedups(ours, baselines, targets),
    ]
    return Outcome(str(subject), [ours, *baselines], figures)


def pope(bench: Bench, family: str = "llava") -> Outcome:
    subject = bench.subject(family)
    cpu_images, cpu_sample, targets = {
        "llava": (8, 2, Targets(cpu={"cached": 2.8, "released": 12}, gpu={"cached": 2, "tuned": 8})),
        "llava-next": (3, 2, Targets(cpu={"released": 12})),
        "instructblip": (8, 18, Targets(cpu={"released": 3})),
        "smolvlm": (12, 9, Targets(cpu={"released": 5})),
        "qwen2.5-vl": (8, 6, Targets(cpu={"cached": 2})),
    }[family]
    job = questions(bench, family, bench.size("images", cpu=cpu_images, accelerator=500))
    (ours,) = bench.ours(subject, job)
    batched = 18 if bench.on_cpu else 18 * (10 if family == "llava-next" else 40)
    if family == "qwen2.5-vl" and bench.on_cpu:
        batched = len(job.requests) // 2  # Its pictures differ in size, so the best baseline answers them all.
    samples = {"released": cpu_sample if bench.on_cpu else 90, "tuned": batched, "cached": 2 * batched}
    baselines = bench.baselines(subject, job, samples)
    is_llava = family == "llava"
    figures = [
        Figure("warm", ours.warm, "s", at_most=bench.on_h100(15 if is_llava else None)),
        Figure("compiling", (ours.cold or 0) - ours.warm, "s", at_most=bench.on_h100(90 if is_llava else None)),
        Figure("rate", len(job.requests) / ours.warm, "questions/s"),
        *bench.efficiency(subject, ours, padding=10 if is_llava else None),
        *bench.speedups(ours, baselines, targets),
    ]
    return Outcome(str(subject), [ours, *baselines], figures)


def captions(bench: Bench, family: str = "llava") -> Outcome:
    is_llava = family == "llava"
    subject, job = bench.subject(family), pictures_to_caption(bench, 16)
    (ours,) = bench.ours(subject, job)
    baselines = bench.baselines(subject, job, {"released": 2 if bench.on_cpu else 4, "tuned": len(job.requests)})
    targets = Targets(cpu={"tuned": 3, "released": 5}, gpu={"tuned": 2}) if is_llava else Targets()
    figures = [
        Figure("warm", ours.warm, "s", at_most=bench.on_h100(22 if is_llava else None)),
        Figure("rate", sum(job.lengths) / ours.warm, "tokens/s"),
        *bench.efficiency(subject, ours),
        *bench.speedups(ours, baselines, targets),
    ]
    return Outcome(str(subject), [ours, *baselines], figures)


def varied(bench: Bench, task: str) -> Outcome:
    """MME with pictures of any size, or prompts and answers of any length."""
    subject, images = bench.subject("llava"), bench.size("images", cpu=4, accelerator=240)
    job = (mme_job if task == "mme" else custom_job)(bench.scratch, images)
    (ours,) = bench.ours(subject, job)
    samples = dict.fromkeys(["tuned", "cached"] if task == "mme" else ["tuned"], len(job.requests))
    baselines = bench.baselines(subject, job, samples)
    figures = [*bench.efficiency(subject, ours), *bench.speedups(ours, baselines, Targets())]
    return Outcome(str(subject), [ours, *baselines], figures)


def forward(bench: Bench) -> Outcome:
    subject, job = bench.subject("smolvlm"), caption_job(bench.scratch, bench.size("images", cpu=2, accelerator=64))
    ours = bench.call("calls:time_forward", subject, job, bench.repeats)
    baselines = bench.in_pytorch("time_forward", subject, job)
    return Outcome(str(subject), [ours, *baselines], bench.speedups(ours, baselines, Targets()))


def products(bench: Bench) -> Outcome:
    rates = bench.call("products:bytes_a_second", max(bench.repeats, 3))
    return Outcome("two rows by a matrix", [], [Figure(name, rate / 1e9, "GB/s") for name, rate in rates.items()])


def relative_cost(bench: Bench, base: Job, others: Sequence[tuple[Job, float | None]]) -> Outcome:
    """Each of `others` over `base`, against its limit."""
    subject = bench.subject("llava")
    first, *rest = bench.ours(subject, base, *(job for job, _ in others))
    figures = []
    for timing, (_, limit) in zip(rest, others, strict=True):
        figures.append(Figure(f"{timing.name} over {first.name}", timing.warm / first.warm, "x", at_most=limit))
        if base.task and timing.engine and first.engine:
            figures.append(Figure("  generating alone", timing.engine / first.engine, "x"))
    return Outcome(str(subject), [first, *rest], figures)


def conversation_cost(bench: Bench) -> Outcome:
    job = conversation_job(bench.scratch, bench.size("tokens", cpu=128, accelerator=256))
    return relative_cost(bench, replace(job, name="original", settings=ORIGINAL), [(job, 1.10)])


def captions_cost(bench: Bench) -> Outcome:
    job = pictures_to_caption(bench, 4)
    return relative_cost(bench, replace(job, name="original", settings=ORIGINAL), [(job, 1.25)])


def methods(bench: Bench) -> Outcome:
    job = questions(bench, "llava", bench.size("images", cpu=4, accelerator=500))
    four = {"method": ["original", "vcd", "m3id", "damro"]}
    return relative_cost(bench, job, [(replace(job, name="four methods", settings=four), 2.3)])


def each_method(bench: Bench, task: str) -> Outcome:
    """Every method alone, and DAMRO with beams, over DAMRO."""
    if task == "pope":
        job, limits = questions(bench, "llava", bench.size("images", cpu=2, accelerator=500)), POPE_COST_LIMITS
    else:
        job, limits = pictures_to_caption(bench, 2), {}
    others: dict[str, dict[str, Any]] = {name: {"method": name} for name in METHOD_NAMES if name != "damro"}
    others["damro, 5 beams"] = {"method": "damro", "beams": 5}
    jobs = [(replace(job, name=name, settings=settings), limits.get(name)) for name, settings in others.items()]
    return relative_cost(bench, job, jobs)


def grid(bench: Bench) -> Outcome:
    job = questions(bench, "llava", bench.size("images", cpu=3, accelerator=500))
    points = {"method": "damro", "alpha": [0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0], "beta": [0.05, 0.1, 0.2]}
    swept = replace(job, name="8x3 grid", settings=points)
    expected = replace(job, name="8x3 grid, expected only", settings=points | {"expected_only": True})
    return relative_cost(bench, job, [(swept, 1.5), (expected, 1.05)])


def python_calls(bench: Bench) -> Outcome:
    """Each of the Python API's calls over `generate`, with trained SmolVLM."""
    subject, pairs = bench.subject("smolvlm"), -(-bench.size("images", cpu=2, accelerator=64) // 2)
    pictures, tokens = usual_photos(bench.scratch, 2 * pairs), bench.options.tokens or 32
    first, *rest = bench.call("calls:time_calls", subject, pictures, tokens, bench.repeats)
    return Outcome(str(subject), [first, *rest], [Figure(each.name, each.warm / first.warm, "x") for each in rest])


def scaling(bench: Bench) -> Outcome:
    """9,000 questions against 90,000. A CPU takes a very thin model, so that any growth in the host's work shows."""
    images = bench.size("images", cpu=500, accelerator=100)
    subject = thin_subject("llava", 1, bench.scratch / "thin") if bench.on_cpu else bench.subject("llava")
    # Never the paper's own questions, which have only 500 images.
    job, larger = (pope_job(bench.scratch, count, ONE_WORD) for count in (images, 10 * images))
    small, large_run = bench.ours(subject, job, replace(larger, name="ten times"))
    held = large_run.counters["array_bytes"] / small.counters["array_bytes"]
    figures = [
        Figure("time", large_run.warm / small.warm, "x", at_most=10),
        Figure("memory in device arrays (the same, within 5%)", held, "x", at_most=1.05),
    ]
    return Outcome(str(subject), [small, large_run], figures)


def growth(bench: Bench) -> Outcome:
    outcome = Outcome("random weights, two layers of width 16, float32")
    for name in bench.call("growth:case_names"):
        small, large = bench.call("growth:time_case", name, bench.scratch, bench.repeats)
        outcome.timings += small, large
        outcome.figures += [
            Figure(f"{name}: ten times the input", large.warm / small.warm, "x", at_most=10),
            Figure("  compiled for the small one", small.counters["programs"], "programs"),
            Figure("  and then for the large one", large.counters["programs"], "programs"),
        ]
    return outcome
