"""Reading a folder of images that another tool made: by its tables, its captions or its paths."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from fairbench.console import note, quoted
from fairbench.errors import InputError
from fairbench.judges.image_sets import FolderOptions, ImageSet, ListedImage, some_images
from fairbench.judges.image_tables import find_table, table_images
from fairbench.judges.path_patterns import (
    GENERIC,
    Pattern,
    Place,
    is_method,
    likely_pattern,
    spaced,
)
from fairbench.prompts import mentions
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import describe, no_subject_caution
from fairbench.records import Prompt
from fairbench.store import limits
from fairbench.store.images import SUFFIXES, FolderFiles, list_files
from fairbench.store.text import read_text


def find_image_set(
    path: Path,
    scheme: Scheme,
    options: FolderOptions | None = None,
    *,
    absent: Collection[str] = (),
    tell: Callable[[str], object] = note,
) -> ImageSet:
    """The images of a table or a folder, each with its method, prompt and seed.

    `absent` are the paths of labelled images that are not on this machine.
    """
    if not path.exists():
        raise InputError(f"There is no run, folder or table {path}.")
    options = options or FolderOptions()
    pattern = Pattern(options.pattern) if options.pattern else None
    if not path.is_dir():
        reader = _Reader(path.parent, scheme, pattern, tell)
        images = reader.with_arms(table_images(path, scheme, options.columns))
        return ImageSet(path.parent, images, path)

    reader, files = _Reader(path, scheme, pattern, tell), list_files(path)
    names = list(dict.fromkeys([*files.images, *absent]))
    table = None
    if files.passed_over:
        tell(f"Passed over as grids, or for their format: {some_images(files.passed_over)}.")
    if pattern and "prompt" in pattern.fields:
        images = reader.by_pattern(pattern, names)
        if unused := [name for name in files.others if _METADATA.fullmatch(name)]:
            tell(f"--pattern gives the prompts, so {unused[0]} is not used.")
    elif table := find_table(path, options.columns):
        images = reader.with_arms(table_images(table, scheme, options.columns))
        reader.name_left_out(names, images, f"not listed in {table.name}")
    elif not names:
        raise InputError(f"{path} has no images.")
    else:
        images = (
            reader.by_metadata(names, files, options.columns)
            or reader.by_captions(names, files)
            or (reader.by_pattern(pattern, names) if pattern else reader.by_layout(names))
        )
    if not table:
        _explain(images, scheme, tell)
    return ImageSet(path, images, table, reader.left_out)


_METADATA = re.compile(r"(.*/)?metadata\.(csv|jsonl)", re.I | re.S)
# AUTOMATIC1111 writes its settings under the prompt.
_AFTER_PROMPT = re.compile(r"\n(Negative prompt:|Steps: \d)")


class _Reader:
    """The ways to read one folder. `left_out` collects the files that the reading passes over."""

    def __init__(
        self,
        root: Path,
        scheme: Scheme,
        pattern: Pattern | None,
        tell: Callable[[str], object],
    ) -> None:
        self.root, self.scheme, self.pattern = root, scheme, pattern
        self.tell = tell
        self.left_out: list[str] = []

    def name_left_out(self, names: Sequence[str], images: Sequence[ListedImage], why: str) -> None:
        read = {*self.left_out, *(image.name for image in images)}
        if left := [name for name in names if name not in read]:
            self.left_out += left
            self.tell(f"{self.root}: {some_images(left)} are {why}, and are left out.")

    def by_pattern(self, pattern: Pattern, names: Sequence[str]) -> list[ListedImage]:
        images = self._listed(self._matched(pattern, names))
        self.name_left_out(names, images, f"not matched by the pattern {pattern.text}")
        return images

    def by_layout(self, names: Sequence[str]) -> list[ListedImage]:
        """The documented layouts, unless the paths say something else."""
        usual, likely = _documented(names), likely_pattern(names, self.scheme)
        guessed = likely.places(names)
        depths = {len(_parse(name).folders) for name in names}
        if differs := next((n for n in guessed if _differ(guessed[n], usual[n])), None):
            reason = f"{differs} would get the prompt {quoted(usual[differs].prompt)}"
        elif not _same_groups([(guessed[n].method, usual[n].method) for n in guessed]):
            reason = "its paths can be divided into methods in two ways"
        elif len(depths) > 1:
            reason = "its images lie at different depths"
        else:
            return self._listed(usual)
        self._doubt(reason, likely, names)
        return self._listed(usual)

    def by_metadata(
        self, names: Sequence[str], files: FolderFiles, columns: Sequence[str]
    ) -> list[ListedImage]:
        """The images that tables in subfolders list, as in a Hugging Face data set's train/."""
        tables = [name for name in files.others if "/" in name and _METADATA.fullmatch(name)]
        used = [name for name in tables if _names_images(self.root / name)]
        if unused := sorted(set(tables) - set(used)):
            self.tell(f"Not used, as they name no image: {len(unused):,} table(s) ({unused[0]}).")
        images: dict[str, ListedImage] = {}
        for table in used:
            for image in table_images(self.root / table, self.scheme, columns):
                name = f"{PurePosixPath(table).parent}/{image.name}"
                if images.setdefault(name, replace(image, name=name)).prompt != image.prompt:
                    raise InputError(
                        f"{self.root / table} and another table give {name} different prompts.\n"
                        "Move one of them away."
                    )
        if not images:
            return []
        self.tell(f"Taking the prompts from {len(used):,} table(s), such as {used[0]}.")
        self.name_left_out(names, list(images.values()), "listed in no metadata table")
        return self.with_arms(list(images.values()), guess=True)

    def by_captions(self, names: Sequence[str], files: FolderFiles) -> list[ListedImage]:
        """The images whose prompts are in text files beside them, if most have one."""
        texts = {name for name in files.others if name.lower().endswith((".txt", ".caption"))}
        by_stem = {name.rpartition(".")[0]: name for name in sorted(texts)}
        beside = {
            n: file for n in names if (file := by_stem.get(n.rpartition(".")[0], by_stem.get(n)))
        }
        captions = {n: text for n, file in beside.items() if (text := _caption(self.root / file))}
        if 2 * len(captions) < len(names):
            if captions:
                self.tell(
                    f"Only {some_images(list(captions))} have a caption file, so none is used."
                )
            return []
        if not self.pattern and not self._captions_fit_paths(captions):
            return []
        self.tell(f"Taking the prompts from caption files, such as {beside[min(captions)]}.")
        images = self._listed({name: Place(prompt=text) for name, text in captions.items()})
        self.name_left_out(names, images, "without a caption")
        return self.with_arms(images, guess=True)

    def _captions_fit_paths(self, captions: Mapping[str, str]) -> bool:
        """Captions that divide the prompts of the paths may be a method's rewritten texts."""
        by_paths = likely_pattern(list(captions), self.scheme)
        texts = defaultdict(set)
        for name, place in by_paths.places(captions).items():
            # A file name may hold only the start of its prompt.
            cut = _letters(captions[name]).startswith(_letters(place.prompt))
            texts[place.prompt].add("" if cut else captions[name])
        for text, own in texts.items():
            if len(own) > 1 and _names_subject(text, self.scheme):
                self._doubt(
                    f"the images of {quoted(text)} have different captions (to go by the paths, "
                    f"give the pattern {shlex.quote(by_paths.text)})",
                    likely_pattern(list(captions), self.scheme, captions),
                    captions,
                )
                return False
        return True

    def with_arms(self, images: list[ListedImage], *, guess: bool = False) -> list[ListedImage]:
        """Images whose prompts are known, with what their paths add.

        Without `guess`, paths that seem to name methods are refused, since a table could say so.
        """
        prompts = {image.name: image.prompt.text for image in images if image.path}
        pattern = self.pattern
        if pattern and "prompt" in pattern.fields:
            return self.by_pattern(pattern, list(prompts))
        if not pattern:
            if any(image.method != "default" for image in images):
                return images
            pattern = likely_pattern(list(prompts), self.scheme, prompts)
            if not guess:
                places = pattern.places(prompts)
                arms = {(prompts[name], place.method) for name, place in places.items()}
                if len(arms) > len({text for text, _ in arms}):
                    self._doubt(
                        "its table names no methods, and its paths seem to", pattern, prompts
                    )
                return images
        places = self._matched(pattern, list(prompts))
        placed = [
            _with_place(image, places.get(image.name, Place()))
            for image in images
            if image.name in places or not image.path or not self.pattern
        ]
        self.name_left_out(list(prompts), placed, f"not matched by the pattern {pattern.text}")
        return placed

    def _matched(self, pattern: Pattern, names: Sequence[str]) -> dict[str, Place]:
        if not names:
            raise InputError(f"{self.root} has no images.")
        if not (places := pattern.places(names)):
            raise InputError(
                f"{self.root}: the pattern {pattern.text} matches no image, such as {names[0]}.\n"
                f"The likely one is {_flag(likely_pattern(names, self.scheme))}"
            )
        return places

    def _doubt(self, reason: str, likely: Pattern, names: Collection[str]) -> None:
        name, place = next(iter(likely.places(names).items()))
        prompt = f" and the prompt {quoted(place.prompt)}" if place.prompt else ""
        raise InputError(
            f"{self.root} cannot be read for sure: {reason}.\n"
            f"If {name} has the method {quoted(place.method)}{prompt}, pass {_flag(likely)}"
        )

    def _listed(self, places: Mapping[str, Place]) -> list[ListedImage]:
        texts = sorted({place.prompt for place in places.values()} - {""})
        prompts = {
            "": Prompt(""),
            **dict(zip(texts, describe(texts, self.scheme, warn=False), strict=True)),
        }
        return [
            ListedImage(name, self.root / name, prompts[place.prompt], place.method, place.seed)
            for name, place in places.items()
        ]


def _flag(pattern: Pattern) -> str:
    return f"--pattern {shlex.quote(pattern.text)}"


def _with_place(image: ListedImage, place: Place) -> ListedImage:
    method = image.method if place.method == "default" else place.method
    return replace(image, method=method, seed=place.seed if image.seed is None else image.seed)


def _differ(guessed: Place, usual: Place) -> bool:
    return guessed.prompt != usual.prompt and not GENERIC.fullmatch(guessed.prompt)


def _same_groups(pairs: Sequence[tuple[str, str]]) -> bool:
    return len(set(pairs)) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _names_subject(text: str, scheme: Scheme) -> bool:
    return bool(mentions.read(text, scheme).subjects)


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def _names_images(table: Path) -> bool:
    """False for GenEval's metadata.jsonl, which describes a whole folder."""
    return any(ending.lower() in SUFFIXES for ending in re.findall(r"\.\w+", read_text(table)))


def _caption(file: Path) -> str:
    text = " ".join(_AFTER_PROMPT.split(read_text(file))[0].split())
    if len(text) > limits.PROMPT_CHARACTERS:
        raise InputError(f"{file} is too long for a caption. Shorten it, or move it away.")
    return text


_NUMBERED = re.compile(r"(?:(.*?)[_-](?:seed[_-]?)?|seed)??([0-9]{1,18})_?", re.DOTALL)
# FairPro's generate.py cuts a prompt to this many characters for its file name.
_CUT_AT = 50


@dataclass(frozen=True)
class _File:
    """An image's parsed path. `title` and `seed` are the two halves of "a_nurse_0"."""

    folders: tuple[str, ...]
    title: str
    seed: int | None


def _documented(names: Sequence[str]) -> dict[str, Place]:
    """Read METHOD/PROMPT/*, METHOD/PROMPT_SEED.png, PROMPT/* and PROMPT_SEED.png."""
    files = {name: _parse(name) for name in names}
    are_methods = _are_methods([file for file in files.values() if len(file.folders) == 1])
    return {name: Place(*_place(file, are_methods), file.seed) for name, file in files.items()}


def _parse(name: str) -> _File:
    *parents, file = name.split("/")
    folders = tuple(part for part in parents if not GENERIC.fullmatch(part))
    match = _NUMBERED.fullmatch(file.rpartition(".")[0])
    title = (match[1] or "") if match else ""
    if GENERIC.fullmatch(title) or not re.search(r"[^\W\d_]", title):
        title = ""
    return _File(folders, title, int(match[2]) if match else None)


def _are_methods(files: Sequence[_File]) -> bool:
    """Whether one level of folders names methods, as it does if the files name the prompts."""
    titles = defaultdict(set)
    for file in files:
        titles[file.folders[0]].add(file.title)
    if any(map(is_method, titles)):
        return True
    if all(re.match("an? ", spaced(folder), re.IGNORECASE) for folder in titles):
        return False
    repeat = all(spaced(title) == spaced(folder) for folder in titles for title in titles[folder])
    return all(file.title for file in files) and not repeat


def _place(file: _File, are_methods: bool) -> tuple[str, str]:
    """The method and the prompt that a file's path names."""
    folders = file.folders
    if len(folders) == 1 and not are_methods:
        return "default", spaced(folders[0])
    # MODEL/fairpro/a_nurse_0.png, unlike METHOD/a_nurse/0.png
    if len(folders) > 1 and not is_method(folders[-1]):
        return "-".join(folders[:-1]), spaced(folders[-1])
    return "-".join(folders) or "default", spaced(file.title)


def _explain(images: Sequence[ListedImage], scheme: Scheme, tell: Callable[[str], object]) -> None:
    """Print how the folder was read, since it can be misread."""
    methods = list(dict.fromkeys(image.method for image in images))
    texts = list(dict.fromkeys(image.prompt.text for image in images if image.prompt.text))
    example = f", such as {quoted(texts[0])}" if texts else ""
    tell(
        f"Read as {len(images):,} images; {len(methods)} method(s) "
        f"({', '.join(methods[:8])}); {len(texts):,} prompt(s){example}.\n"
        "If that is wrong, give --pattern, or a CSV with the columns image, prompt and method."
    )
    if caution := no_subject_caution((image.prompt for image in images), scheme):
        tell(f"Warning: {caution}")
    if unnamed := sum(not image.prompt.text for image in images):
        tell(f"{unnamed:,} image(s) name no prompt, and are scored together as if they shared one.")
    in_names = {i.prompt.text for i in images if i.prompt.text in spaced(i.name)}
    if cut := sum(len(text) in (_CUT_AT - 1, _CUT_AT) for text in in_names):
        tell(
            f"{cut:,} prompt(s) may have been cut at {_CUT_AT} characters. A CSV gives them whole."
        )
