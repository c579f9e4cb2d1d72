"""Answer a prompt about a picture. The answer streams to standard output; progress goes to standard error."""

import json
import sys
import time
from collections.abc import Sequence

from damro_jax.cli import Parser, options

JSON_FIELDS = ("text", "token_ids", "logprobs", "outlier_indices", "stop_reason")
# What a character decodes to until all its bytes have come.
UNFINISHED_CHARACTER = "\ufffd"


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="damro generate", description=__doc__)
    options.add_request_options(parser, conversations=True)
    parser.add_argument(
        "--json", action="store_true", help=f"print one object with {', '.join(JSON_FIELDS)} and prompt_token_ids"
    )
    options.add_model_options(parser)
    options.add_decoding_options(parser)
    args = parser.parse_args(argv)

    from damro_jax.inputs.pictures import image_size

    request = options.request_from(args)
    for picture in request.pictures:
        image_size(picture)  # Refuses a bad one before JAX starts.
    requests, decodings = [request], [options.decoding_from(args)]

    from damro_jax.checkpoint import open_checkpoint
    from damro_jax.model import load

    checkpoint = open_checkpoint(args.model, **options.picture_settings(args))
    checked = checkpoint.check(requests, decodings)
    options.refuse_several_prompts(args)
    started = time.perf_counter()
    # One picture has no use for a data axis.
    model = load(checkpoint, **{"mesh": "1x", **options.device_settings(args)})
    print(f"Loaded in {time.perf_counter() - started:.1f} s", file=sys.stderr)

    started, printed = time.perf_counter(), ""
    for _, _, result in model.answer(checked, partial=not args.json):
        text = result.text if result.stop_reason else result.text.rstrip(UNFINISHED_CHARACTER)
        if not args.json and text.startswith(printed):
            print(text[len(printed) :], end="", flush=True)
            printed = text
    if args.json:
        prompt_ids = checked.prompt_ids(checked.groups[0].layouts, next(iter(checked.groups[0].prompts)), 0)
        fields = {name: getattr(result, name) for name in JSON_FIELDS} | {"prompt_token_ids": prompt_ids}
        print(json.dumps(fields), flush=True)
    else:
        # Bytes that turn out to be invalid can change text that is already on the screen.
        print(result.text[len(printed) :], flush=True)
    seconds = time.perf_counter() - started
    print(f"{len(result.token_ids)} tokens in {seconds:.1f} s (stop: {result.stop_reason})", file=sys.stderr)
