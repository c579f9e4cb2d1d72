"""The options that say where each task's data is, and how it is scored."""

from argparse import ArgumentParser
from typing import Any

QUESTIONS_HELP = {
    "pope": "question files, as JSON lines or an array (default: fetch the paper's three)",
    "chair": "lists of `image` or `image_id` (default: the paper's 500, or all of an --images that is not val2014)",
    "qa90": "rows of `id`, `image` and `instruction` (default: fetch the paper's 90)",
    "custom": "JSON lines of `image` and `prompt`",
}


def add_images_option(parser: Any) -> None:
    parser.add_argument(
        "--images", metavar="DIR", help="default: beside the question file, or else fetch them from COCO val2014"
    )


def add_parser_option(parser: Any) -> None:
    parser.add_argument("--parser", type=str.lower, metavar="NAME", help="POPE: default, pope or damro (the paper's)")


def add_answer_key_option(parser: Any) -> None:
    parser.add_argument("--answer-key", metavar="KEY", help="the key that holds the reply, where that is not clear")


def add_sides_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="a run's folder, a folder of answers, or an answers file from any tool")
    add("b", metavar="B", nargs="?", help="the same; leave it out to compare the methods within run A")
    add("--method", nargs="+", action="extend", metavar="NAME", help="of a run: one for both sides, or one for each")
    add_answer_key_option(parser)


def add_truth_options(parser: Any) -> None:
    add = parser.add_argument
    add("--annotations", metavar="DIR", help="CHAIR: COCO's 2014 or 2017 annotations (default: fetch val2014's)")
    add("--objects", metavar="FILE", help="CHAIR: instead, a JSON object of image ids and their true objects")
    add("--synonyms", metavar="FILE", help="CHAIR: the synonym table (default: fetch it)")
    add("--lemmatizer", type=str.lower, metavar="NAME", help="CHAIR: plurals (default), or the paper's wordnet")


def add_data_options(parser: ArgumentParser, task: str) -> None:
    group = parser.add_argument_group("data")
    add = group.add_argument
    if task == "mme":
        add("--data", metavar="PATH", help="MME's folder, or its parquet files (default: fetch lmms-lab/MME)")
        add("--tasks", nargs="+", action="extend", metavar="NAME", help="or `all` (default: the four on hallucination)")
        return
    add("--questions", nargs="+", action="extend", metavar="FILE", help=QUESTIONS_HELP[task])
    add_images_option(group)
    if task == "pope":
        add_parser_option(group)
    if task == "chair":
        add("--all-images", action="store_true", help="caption every picture in --images")
        add("--prompt", default="short", metavar="TEXT", help="short (the paper's, default), detailed, or your own")
        add_truth_options(group)


def add_paper_model_option(parser: ArgumentParser) -> None:
    parser.add_argument("--paper-model", action="store_true", help="--model is one of the paper's, under another name")


def add_run_options(parser: ArgumentParser) -> None:
    """Where a run is kept, and what it runs on."""
    add = parser.add_argument_group("run").add_argument
    add("--out", required=True, metavar="DIR", help="the run's folder; the same command resumes in it")
    add("--batch-size", type=int, metavar="N", help="images in flight (default: by free memory)")
    add("--distributed", action="store_true", help="share the images among hosts that all run this command")
    add("--coordinator", metavar="HOST:PORT", help="with --distributed: host 0's address (default: JAX finds it)")
    add("--num-processes", type=int, metavar="N", help="with --coordinator: how many hosts")
    add("--process-id", type=int, metavar="I", help="with --coordinator: this host's number, from 0")
