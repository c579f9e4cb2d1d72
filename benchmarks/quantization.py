"""How far int8 weights move the first token's logits, before and after the contrast that magnifies their error."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import damro_jax
from benchmarks.subjects import SMOLVLM
from damro_jax.cli import Parser, run
from damro_jax.tasks.registry import load_task


def first_step(model: Any, requests: list[damro_jax.Request]) -> np.ndarray:
    """[branch, request, vocabulary]"""
    return np.array([[each.full[0], each.negative[0]] for each in model.logits(requests)]).swapaxes(0, 1)


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="python -m benchmarks.quantization", description=__doc__)
    parser.add_argument("--model", default=SMOLVLM, help="default: %(default)s, untiled")
    parser.add_argument("--dtype", default="float32", help="of the activations, and of the weights compared against")
    parser.add_argument("--questions", type=Path, required=True, metavar="FILE", help="a POPE file")
    parser.add_argument("--images", type=Path, required=True, metavar="DIR")
    args = parser.parse_args(argv)

    task = load_task("pope", {"questions": [args.questions], "images": args.images})
    found = []
    for quantize in (None, "int8"):
        model = damro_jax.load(args.model, dtype=args.dtype, quantize=quantize, tiles=args.model != SMOLVLM)
        family = model.checkpoint.family.name
        requests = [damro_jax.Request(question.path, task.prompt(question, family)) for question in task.questions]
        found.append(first_step(model, requests))
        alpha = model.checkpoint.defaults("pope").alpha
        del model

    # Only differences between logits matter, so each is taken against the runner-up.
    best_two = np.argsort(-found[0][0], axis=1)[:, :2]
    exact, rounded = (np.diff(np.take_along_axis(each, best_two[None], axis=2))[..., 0] for each in found)
    full, negative = rounded - exact
    print(f"RMS error in the gap between the two likeliest first tokens, over {len(requests)} questions:")
    for name, error in (("full branch", full), (f"DAMRO, alpha {alpha:g}", (1 + alpha) * full - alpha * negative)):
        print(f"  {name}: {np.sqrt(np.mean(error**2)):.3f}")


if __name__ == "__main__":
    run(main)
