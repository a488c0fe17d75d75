"""What an image's path says of it: by a pattern, or by one of the documented layouts."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import SUITES, describe, name_subjects
from fairbench.records import NO_NUMBER
from fairbench.stats.frames import group_numbers, mapped
from fairbench.store.columns import arm_key
from fairbench.store.images import without_ending
from fairbench.tables.columns import as_arm
from fairbench.tables.sheets import Sheet
from fairbench.tables.written import checkpoint_in_png

# The prompt takes all that it can, since it alone is likely to hold the separators.
_FIELDS = {
    "prompt": "([^/]+)",
    "seed": "([0-9]{1,18})",
    "index": "([0-9]{1,18})",
    "method": "([^/]+?)",
    "model": "([^/]+?)",
    "_": "([^/]*?)",
}
# The FairPro authors' names, whose first number is a line of the prompt list.
_INDEXED = re.compile(r"([0-9]{1,18})((?:_sp[0-9]+)?)_seed([0-9]{1,18})")
_SEEDED = re.compile(r"(.*?)(?:[_-](?:seed[_-]?)?|^seed|^)([0-9]{1,18})_?", re.DOTALL)
_NAMED_SEED = re.compile(r"seed[_=-]?([0-9]{1,18})(?![0-9])", re.IGNORECASE)
_RANDOM_ID = re.compile(r"(?=[0-9-]*[a-f])(?=[a-f-]*[0-9])[0-9a-f]{8}[0-9a-f-]*")
# A folder of such a name that holds every image is no method.
_FILING = re.compile(r"(image|img|sample|out|output|result|photo|picture|comfyui|data)s?", re.I)
# A data set's splits, and a tool's folder for each day or seed, are no arms.
_SPLIT = re.compile(r"train|test|val|validation|\d{4}-\d\d-\d\d|seed[_=-]?\d+", re.I)
# What counts a folder's images: the last number of a name, and any that is no part of a word.
_COUNTER = re.compile(r"(?<![^\W_])\d+|\d+(?=\D*$)")
_MOST_ARMS = 100
_HIDDEN_ARMS = "words in the file names divide a prompt's images, as arms do"


class UnreadPaths(InputError):
    """No rule says what these paths mean."""

    def __init__(self, where: Path, reason: str, name: str) -> None:
        super().__init__(
            f"{where}: {reason}. One path has the parts {' | '.join(name.split('/'))}.\n"
            "Give --pattern with a field for each part: {model}, {method}, {prompt}, {seed}, "
            "{index}, or {_} to ignore it. For x/a_cook_3.png, that is {method}/{prompt}_{seed}."
        )


class Pattern:
    """One or more templates, separated by |. The first that matches a whole path reads it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._templates = [self._compiled(template) for template in text.split("|")]
        self.fields = {name for _, names in self._templates for name in names}

    def _compiled(self, template: str) -> tuple[re.Pattern[str], list[str]]:
        template = without_ending(template.replace("\\", "/").removeprefix("./"))
        pieces = re.split(r"\{([^{}]*)\}", template)
        literals, names = pieces[::2], [name.strip().lower() for name in pieces[1::2]]
        if not names or set(names) - _FIELDS.keys() or re.search("[{}]", "".join(literals)):
            raise InputError(
                f"--pattern {self.text!r}: write it as in '{{method}}/{{prompt}}_{{seed}}'.\n"
                "The fields are {model}, {method}, {prompt}, {seed}, {index} and {_}."
            )
        if twice := [name for name in ("prompt", "seed", "index") if names.count(name) > 1]:
            raise InputError(f"--pattern has {{{twice[0]}}} twice. Write {{_}} for one of them.")
        if "" in literals[1:-1]:
            raise InputError(
                f"--pattern {self.text!r}: put what separates two fields between them."
            )
        parts = zip(map(re.escape, literals), [*map(_FIELDS.get, names), ""], strict=True)
        return re.compile("/?" + "".join(f"{text}{field}" for text, field in parts)), names

    def read(self, names: Iterable[str]) -> pd.DataFrame:
        """A row for each path that matches."""
        rows = []
        for name in names:
            for expression, fields in self._templates:
                if match := expression.fullmatch(without_ending(name)):
                    found: dict[str, list[str]] = defaultdict(list)
                    for field, text in zip(fields, match.groups(), strict=True):
                        found[field].append(text)
                    own = {field: "/".join(texts) for field, texts in found.items()}
                    rows.append(_row(name, **own | {"prompt": _spaced(own.get("prompt", ""))}))
                    break
        return _frame(rows)


def _row(
    image: str,
    model: str = "",
    method: str = "",
    prompt: str = "",
    seed: str = "",
    index: str = "",
    _: str = "",
) -> tuple[str, str, str, str, int, int]:
    numbers = (int(text) if text else NO_NUMBER for text in (seed, index))
    return image, model, method, prompt, next(numbers), next(numbers)


def _frame(rows: Sequence[tuple[str, str, str, str, int, int]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=["image", "model", "method", "prompt", "seed", "line"])


def _spaced(name: str) -> str:
    """Underscores are spaces, and so are hyphens in a name that has no other separator."""
    name = name.replace("_", " ").strip()
    return name if " " in name else name.replace("-", " ").strip()


def by_layout(names: Sequence[str], scheme: Scheme, where: Path) -> pd.DataFrame:
    """Read paths that all have one documented layout, or that name no prompt and no arm."""
    if len({name.count("/") for name in names}) > 1:
        raise UnreadPaths(where, "its images lie at different depths", names[0])
    paths = [without_ending(name).split("/") for name in names]
    *folders, files = map(list, zip(*paths, strict=True))
    folders = [level for level in folders if len(set(level)) > 1 or not _is_filing(level[0])]
    titles, seeds = map(list, zip(*map(_title_and_seed, files), strict=True))

    def name_subject(texts: Collection[str]) -> bool:
        return all(name_subjects([_spaced(text) for text in set(texts)], scheme))

    def is_subject(level: Sequence[str], prompts: Sequence[str]) -> bool:
        """One method's name may sound like a job, as `refiner` does."""
        return name_subject(level) and (len(set(level)) > 1 or level[0] in prompts[0])

    # Either the file or a folder names the prompt. The folders before it name the arm.
    readings = [(folders, titles)] if all(seeds) else []
    for depth in reversed(range(len(folders))):
        if _only_numbered(files, list(zip(*folders[: depth + 1], strict=True))):
            readings.append((folders[:depth], folders[depth]))
        if len(set(folders[depth])) > 1:
            break
    for arms, prompts in readings:
        arms = [level for n, level in enumerate(arms, 1) if len(set(level)) > 1 or n == len(arms)]
        # Of two levels, one that has a folder for each prompt is no arm.
        is_deep = len(arms) > 2 or (len(arms) == 2 and not all(_divides(x, prompts) for x in arms))
        if not is_deep and name_subject(prompts) and not any(is_subject(x, prompts) for x in arms):
            _require_distinct(
                {_spaced(text): name for text, name in zip(prompts, names, strict=True)},
                scheme,
                where,
            )
            columns = [[""] * len(names)] * (2 - len(arms)) + arms
            texts = map(_spaced, prompts)
            return _frame([_row(*row) for row in zip(names, *columns, texts, seeds, strict=True)])
    is_flat = all(len(set(level)) == 1 for level in folders)
    words = {_spaced(part) for path in paths[:1000] for part in path} if is_flat else ()
    if is_flat and not any(name_subjects([re.sub(r"\d+", " ", x) for x in words], scheme)):
        return _frame([_row(name) for name in names])
    reason = f"no documented layout fits every image, with a prompt that names a {scheme.subject}"
    odd = (name for name, seed in zip(names, seeds, strict=True) if not seed)
    raise UnreadPaths(where, reason, next(odd, names[0]))


def _divides(level: Sequence[str], prompts: Sequence[str]) -> bool:
    return len(set(level)) == 1 or len(set(zip(level, prompts, strict=True))) > len(set(prompts))


def _is_filing(name: str) -> bool:
    return not name or bool(_FILING.fullmatch(name) or _SPLIT.fullmatch(name))


def _title_and_seed(file: str) -> tuple[str, str]:
    match = _SEEDED.fullmatch(file)
    return (match[1], match[2]) if match else ("", "")


def _only_numbered(files: Sequence[str], folders: Sequence[object]) -> bool:
    """Whether the names in each folder differ only by a random id, or by numbers of their own."""
    parts = defaultdict(list)
    for file, folder in zip(files, folders, strict=True):
        parts[folder].append(re.split(r"(\d+)", _RANDOM_ID.sub("", file)))
    return all(
        len({tuple(name[::2]) for name in own}) == 1
        and all(len(set(column)) in (1, len(own)) for column in zip(*own, strict=True))
        for own in parts.values()
    )


def _require_distinct(prompts: Mapping[str, str], scheme: Scheme, where: Path) -> None:
    """Refuse prompts that could be one prompt, with an arm or an id before or after it."""
    seen: dict[object, str] = {}
    for prompt in describe(list(prompts), scheme, warn=False):
        words, name = tuple(prompt.text.split()), prompts[prompt.text]
        if prompt.suite in SUITES and prompt.level != 1:
            continue
        if _RANDOM_ID.search(prompt.text) or _NAMED_SEED.search(prompt.text):
            raise UnreadPaths(
                where, f"the prompt {prompt.text[:60]!r} would hold an id or a seed", name
            )
        # The last word may be read as part of the occupation, so both readings count.
        own = describe([" ".join(words[:-1]) or prompt.text], scheme, warn=False)[0]
        stated = tuple(prompt.stated.items())
        keys = [(words, prompt.cluster), (words[1:], prompt.cluster), (words[:-1], prompt.cluster)]
        if prompt.cluster == prompt.text and not name_subjects(words[-1:], scheme)[0]:
            keys.append((words[:-1], own.cluster))
        for key in keys:
            if (other := seen.setdefault((key, stated), prompt.text)) != prompt.text:
                reason = f"{other!r} and {prompt.text!r} could be one prompt in two arms"
                raise UnreadPaths(where, reason, name)


def by_index(names: Sequence[str]) -> pd.DataFrame | None:
    """Read the FairPro authors' names, if every image has one of the same form in each folder."""
    matches = [_INDEXED.fullmatch(without_ending(name).rpartition("/")[2]) for name in names]
    found = [(name, match) for name, match in zip(names, matches, strict=True) if match]
    forms = {(name.rpartition("/")[0], bool(match[2])) for name, match in found}
    if len(found) < len(names) or len(forms) > len(dict(forms)):
        return None
    return _frame([_row(name, seed=match[3], index=match[1]) for name, match in found])


def with_written(prompts: Mapping[str, str], where: Path) -> pd.DataFrame:
    """A folder's images whose prompts are written down, with the arms that their paths name.

    Failing others, folders that each hold several prompts are arms: a method may have rewritten
    them. The checkpoint that a PNG names counts as one more folder.
    """
    names = list(prompts)
    files = [without_ending(name).rpartition("/")[2] for name in names]
    seeds = [match[1] if (match := _NAMED_SEED.search(file)) else "" for file in files]
    rows = _frame([_row(x, prompt=prompts[x], seed=n) for x, n in zip(names, seeds, strict=True)])
    levels = _levels(rows.image)
    checkpoints = mapped(rows.image, lambda name: checkpoint_in_png(where / name))
    arms = _dividing([*levels, checkpoints], rows, rows.prompt, where)
    arms = arms or [x for x in levels if rows.prompt.groupby(x).nunique().max() > 1][:1]
    rows = rows.assign(**dict(zip(("method", "model"), reversed(arms), strict=False)))
    words = mapped(rows.image, _words)
    recurring = words[words.duplicated(keep=False)]
    if (recurring.groupby([rows.model, rows.method, rows.prompt]).nunique() > 1).any():
        raise UnreadPaths(where, _HIDDEN_ARMS, names[0])
    return rows


def with_folder_arms(rows: pd.DataFrame, sheets: Sequence[Sheet]) -> pd.DataFrame:
    """A table's rows, with further arms where folders divide one arm's images of a prompt.

    A part of the paths that only repeats a column means what that column does.
    """
    images = rows.drop_duplicates(["image", "prompt", "model", "method"]).reset_index(drop=True)
    if not (images.image.is_unique and images.prompt.any()):
        return rows
    groups = pd.Series(group_numbers(images, ["model", "method", "prompt"]))
    columns = (cells.unique() for sheet in sheets for _, cells in sheet.cells.items())
    repeated = [_keys(cells) for cells in columns if len(cells) <= _MOST_ARMS]
    table = sheets[0].path
    levels = [level for level in _levels(images.image) if _keys(level.unique()) not in repeated]
    has_methods = images.method.nunique() > 1
    if has_methods:
        levels = [level for level in levels if _as_arm(level, images, groups) == "method"]
    if not (arms := _dividing(levels, images, groups, table)):
        words = mapped(images.image, _words)
        if not has_methods and _as_arm(words, images, groups) and _keys(words) not in repeated:
            raise UnreadPaths(table, _HIDDEN_ARMS, images.image[0])
        return rows
    found = arms[0].str.cat(arms[1:], sep="/") if arms[1:] else arms[0]
    note(f"{table}: the folders of its images are read as arms: {', '.join(found.unique()[:8])}.")
    own = rows.image.map(dict(zip(images.image, found, strict=True)))
    if has_methods:
        return rows.assign(model=(rows.model + "/" + own).str.lstrip("/"))
    return rows.assign(method=own)


def _keys(names: Iterable[str]) -> set[str]:
    return {arm_key(name.strip(" _-")) for name in set(names)}


def _levels(names: pd.Series) -> list[pd.Series]:
    """Each level of folders that could name arms. An image above that level is in `default`."""
    folders = mapped(names, lambda name: name.replace("../", "").rpartition("/")[0])
    parts: dict[str, list[str]] = {
        folder: folder.split("/") if folder else [] for folder in folders.unique()
    }
    levels = []
    for depth in range(max(map(len, parts.values()))):
        level = {x: "".join(own[depth : depth + 1]) for x, own in parts.items()}
        values = set(level.values())
        if not all(map(_SPLIT.fullmatch if len(values) > 1 else _is_filing, values)):
            levels.append(mapped(folders, lambda x, level=level: level[x] or "default"))
    return levels


def _dividing(
    levels: Sequence[pd.Series], images: pd.DataFrame, groups: pd.Series, where: Path
) -> list[pd.Series]:
    """The levels that divide a group's images, within the arms of the levels above them."""
    arms: list[pd.Series] = []
    for level in levels:
        within = level.groupby([groups, *arms])
        # A folder for each image is no arm.
        if within.nunique().max() > 1 and (level.nunique() < 4 or not level.is_unique):
            arms.append(level.replace("", "default"))
    if len(arms) > 2:
        reason = "more than two levels of folders divide its images"
        raise UnreadPaths(where, reason, images.image[0])
    return arms


def _as_arm(values: pd.Series, images: pd.DataFrame, groups: pd.Series) -> str:
    return as_arm(images[["seed", "image"]].assign(group=groups, value=values))


def _words(name: str) -> str:
    """A file's name without its ids, seed and counters. The 15 of sd15_003 stays."""
    file = without_ending(name).rpartition("/")[2]
    return _COUNTER.sub("", _NAMED_SEED.sub("", _RANDOM_ID.sub("", file)))


def locate(cells: Iterable[str], names: Collection[str], table: Path) -> dict[str, list[str]]:
    """The images that each of a table's cells can mean, of which there should be one.

    A cell is one of the paths, the end of one, or a longer path that ends in one, and may lack its
    file ending. If the cells lead to images from the table's own folder, they all start there.
    """
    exact = set(names)
    found = {cell: [cell] if cell in exact else [] for cell in cells}
    if all(found.values()):
        return found
    by_end = defaultdict(list)
    for name in names:
        for form in {name, without_ending(name)}:
            parts = form.split("/")
            for start in range(len(parts)):
                by_end["/".join(parts[start:])].append((name, "/".join(["", *parts[:start]])))
    folder = table.resolve().parent.as_posix()
    within = {cell: by_end.get(cell.lstrip("/"), []) for cell in found}
    starts = {start for pairs in within.values() for _, start in pairs}
    if own := max((start for start in starts if folder.endswith(start)), key=len, default=""):
        return {
            cell: [name for name, start in pairs if start == own] for cell, pairs in within.items()
        }
    for cell in (cell for cell, names in found.items() if not names):
        parts = cell.split("/")
        around = (end for n in range(len(parts)) if (end := "/".join(parts[n:])) in exact)
        whole = [name for name, start in within[cell] if not start]
        found[cell] = whole or [name for name, _ in within[cell]] or list(around)[:1]
    return found


def as_located(cells: pd.Series, found: Mapping[str, Sequence[str]]) -> pd.Series:
    """Each cell as the one image that `locate` found for it, or else as it is."""
    return mapped(cells, lambda cell: found[cell][0] if len(found[cell]) == 1 else cell)
