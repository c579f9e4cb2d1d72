"""Caption COCO images, and compare the encoder's and decoder's attention for hallucinated and true mentions."""

from collections.abc import Sequence

from damro_jax.cli import Parser, options
from damro_jax.cli.run_options import add_layer_option, add_run_options, add_task_options
from damro_jax.runs.hosts import join
from damro_jax.support.progress import remark
from damro_jax.tasks.registry import StudiedTask


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="damro study", description=__doc__, conflict_handler="resolve")
    add_run_options(parser)
    add_task_options(parser.add_argument_group("data"), StudiedTask.options)
    options.add_model_options(parser)
    options.add_decoding_options(parser)
    group = parser.add_argument_group("study", "The method defaults to original, as in the paper.")
    group.add_argument("--prompt", metavar="TEXT", help="default: the paper's, which asks what can be seen")
    add_layer_option(group)
    args = parser.parse_args(argv)

    from damro_jax.attention_maps.consistency import study_task

    with join(args.distributed, args.coordinator, args.num_processes, args.process_id) as hosts:
        task = study_task(args.out, vars(args), hosts)

        # Imported only now, so that bad data is reported before JAX starts.
        from damro_jax.attention_maps.study import StudyRun
        from damro_jax.runs.lazy_model import LazyModel

        model = LazyModel.from_arguments(args)
        decoding = options.given(args, options.DECODING_SETTINGS)
        planned = StudyRun(model, task, args.method or "original", args.layer, decoding)
        study = planned.study(args.out, hosts, args.batch_size)
    if study:
        print(study)
        remark(f"results are in {study.folder}")
