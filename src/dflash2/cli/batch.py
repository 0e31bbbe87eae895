"""Answer a file of prompts into a JSONL file. The same command resumes a run that was stopped."""

from argparse import ArgumentParser, Namespace

from dflash2.cli.arguments import add_model_arguments, add_sampling_arguments, from_flags, sampling_params
from dflash2.cli.terminal import exit_on_sigterm
from dflash2.config.options import ModelOptions, Speculation
from dflash2.errors import DFlash2Error, notices
from dflash2.util.files import expanded


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=expanded, metavar="FILE", help="a JSONL, JSON, CSV, Parquet or text file of prompts")
    add("--out", type=expanded, required=True, metavar="FILE.jsonl", help="gets a line for each prompt, in order")
    add("--field", metavar="NAME", help="the column or key of the prompts, if it is an unusual one")
    add("--system", metavar="TEXT", help="a system message, for the prompts that have none")
    add_model_arguments(parser)
    add_sampling_arguments(parser)


def run(options: Namespace) -> int:
    params = sampling_params(options)
    model, speculation = from_flags(ModelOptions, options), from_flags(Speculation, options)

    from dflash2.api.prompt_files.prompts import read_prompts
    from dflash2.api.prompt_files.replies import ReplyFile
    from dflash2.loader.model import load_model

    conversations = read_prompts(options.file, options.field)
    if any(each.follow_ups for each in conversations):
        raise DFlash2Error(
            f"{options.file} has prompts of several user turns, and batch writes one reply to each row. Give each row "
            "one prompt, or a whole conversation as `messages`."
        )
    if options.system:
        system = {"role": "system", "content": options.system}
        conversations = [
            each if each.messages[0]["role"] == "system" else each._replace(messages=[system, *each.messages])
            for each in conversations
        ]
    with exit_on_sigterm(), ReplyFile(options.out, conversations, str(model.model)) as replies:
        if replies.written < len(conversations):
            loaded = load_model(model, speculation)
            replies.fill(loaded.runner(speculation), params.with_defaults(loaded.plan.sampling))
        else:
            notices.warning("%s has a reply to every prompt already.", options.out)
    if replies.failed:
        raise DFlash2Error(f"{replies.failed} prompts got no reply. Their lines in {options.out} have an `error`.")
    return 0
