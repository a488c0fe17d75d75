"""Users' runs, folders and tables, read as the image table and the labels that join on it.

docs/reading.md states the rules.
"""

from dataclasses import dataclass
from pathlib import Path

from fairbench.errors import InputError
from fairbench.options import flag


@dataclass(frozen=True)
class Reading:
    """How to read another tool's paths and tables, where they do not say it themselves.

    `prompt_lines` are those of the --prompts that a folder was judged with.
    """

    group = "reading folders and tables"

    pattern: str | None = flag(
        None,
        "how to read the images' paths, without the file ending, as in "
        "'{method}/{prompt}/{seed}'. Also {model}, {index}, and {_} for what to ignore "
        "(default: the one that the folder was judged with, else a documented layout)",
    )
    prompts: Path | None = flag(
        None,
        "a text file whose lines {index} counts from 0. A file of one line gives every image "
        "that prompt",
        metavar="FILE",
    )
    columns: tuple[str, ...] = flag(
        (),
        "what a table's column holds: method, model, prompt or another of our columns, an "
        "attribute, or ignore. The NAME * is every unknown column. May be repeated",
        "--column",
        action="append",
        metavar="NAME=MEANING",
    )
    maps: tuple[str, ...] = flag(
        (),
        "what a table's own values mean, as in 'gender:1=male,2=female'. May be repeated",
        "--map",
        action="append",
        metavar="ATTRIBUTE:VALUE=CLASS",
    )
    prompt_lines: tuple[str, ...] = ()

    @property
    def reads_paths(self) -> bool:
        return bool(self.pattern or self.prompts or self.prompt_lines)

    def refuse_for_run(self, run: Path) -> None:
        if self.reads_paths:
            raise InputError(
                f"{run} is a run, and knows what each image is. Leave out --pattern and --prompts."
            )
