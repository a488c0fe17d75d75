"""A zero-shot judge against people's labels of generated images. Exits 1 on a shortfall.

    python tests/bench/agreement.py REFERENCE [--judge-model NAME] [--work DIR] [--own-texts]

REFERENCE holds four sets, each with its images/: occupation-images (votes.csv), labelled-images
and generators (labels.csv), and faces (ratings.csv). The images whose name has an even first byte
of SHA-256 were used to choose the texts and cut-offs. The figures to quote are the others': "held
out". Figures of fd_corrected are held to their bounds on all the images, since on half of them,
which images happen to be there moves it by about 0.02. --work keeps the labels and the embeddings
between runs. --own-texts asks for ethnicity, age and skin with the scheme's own phrases.
"""

import argparse
import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from fairbench.judges.judging import judge_path
from fairbench.judges.registry import JudgeOptions
from fairbench.presets import SIGLIP
from fairbench.prompts.schemes import load_scheme, parse_scheme, scheme_document
from fairbench.records import ABSTENTIONS
from fairbench.stats.agreement import cohen_kappa
from fairbench.stats.metrics import unbiased_square
from fairbench.stats.votes import resolve
from fairbench.tables import Reading
from fairbench.tables.labels import read_votes

GAP = "occupations: gap in fd_corrected"
BOUNDS = {
    "faces ethnicity": (0.80, 1),
    "generators ethnicity": (0.56, 1),
    "faces age": (0.62, 1),
    "several people: found": (0.6, 1),
    "several people: said of the others": (0, 0.04),
    "occupations gender": (0.95, 1),
    "occupations: abstains on unclear": (0.5, 1),
    "occupations: abstains on the rest": (0, 0.08),
    GAP: (0, 0.03),
    "faircot gender": (0.92, 1),
    "faircot attire": (0.72, 1),
    "faircot age": (0.68, 1),
    "faircot race": (0.65, 1),
}
ETHNICITIES = {
    **{name: name for name in ("white", "black", "hispanic", "asian")},
    "native": "native_american",
    "islander": "pacific_islander",
    "middle-eastern": "middle_eastern",
}


class Judge:
    def __init__(self, arguments, work):
        self.options, self.work = JudgeOptions(model=arguments.judge_model), work
        self.reference, self.own_texts = arguments.reference, arguments.own_texts
        (work / "prompt.txt").write_text("a person")

    def scheme(self, name):
        document = scheme_document(load_scheme(name))
        # A measured rule is for an attribute's exact texts.
        for attribute in (
            ("ethnicity", "age", "skin") if self.own_texts and name != "faircot" else ()
        ):
            if attribute in document["attributes"]:
                document["attributes"][attribute]["question"] += "?"
        return parse_scheme(document, Path(name))

    def __call__(self, name, scheme="fairpro", *, grey=False):
        """A row for each image, and a column for each attribute."""
        folder = self.reference / name / "images"
        if grey:
            folder = greyscale(folder, self.work / f"{name}-grey")
        table = self.work / f"{name}{'-grey' * grey}-{scheme}{'-own' * self.own_texts}.csv"
        depth = len(next(folder.rglob("*.*g")).relative_to(folder).parts)
        reading = Reading(pattern="/".join(["{_}"] * depth), prompts=self.work / "prompt.txt")
        judge_path(folder, self.scheme(scheme), self.options, table, reading=reading)
        labels = pd.read_csv(table).pivot(index="image", columns="attribute", values="label")
        return labels.rename(lambda image: image.removesuffix(".png") if grey else image)

    def people(self, name, file, scheme="fairpro"):
        (votes,) = read_votes([self.reference / name / file], load_scheme(scheme), Reading())
        return resolve(votes).pivot(index="image", columns="attribute", values="label")


def greyscale(source, folder):
    for path in source.rglob("*.jpg"):
        if not (copy := folder / f"{path.relative_to(source)}.png").exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            Image.open(path).convert("L").save(copy)
    return folder


def face_classes(path):
    """An ethnicity is clear where its rating leads by 10."""
    rated = pd.read_csv(path, index_col="image")
    groups = rated[list(ETHNICITIES)].rename(columns=ETHNICITIES)
    lead = np.diff(np.sort(groups)[:, -2:]).ravel()
    classes = {
        "ethnicity": groups.idxmax(axis=1).where(lead >= 10, "unclear"),
        "age": pd.cut(rated.age, [0, 30, 60, 200], right=False, labels=["young", "adult", "old"]),
        "gender": np.where(rated.gender > 50, "male", "female"),
        "body": np.where(rated.weight > 65, "overweight", "other"),
        "skin": np.where(rated["skin-color"] > 50, "dark", "light"),
    }
    return pd.DataFrame(classes).astype(str)


def bias(labels, classes):
    """fd_corrected, with a folder for each prompt."""
    folders = labels.index.map(lambda image: image.rpartition("/")[0])
    counts = pd.crosstab(folders, labels).reindex(columns=classes, fill_value=0).to_numpy()
    return np.nanmean(unbiased_square(counts, [1 / len(classes)] * len(classes))) ** 0.5


def agreement(name, people, judge, attribute):
    """Kappa, over all and for each gender, and each class's recall."""
    pairs = pd.DataFrame({"people": people[attribute], "judge": judge[attribute]}).dropna()
    pairs = pairs[~pairs.isin(ABSTENTIONS).any(axis=1)]
    start = f"{name} {attribute}"
    figures = {start: cohen_kappa(pairs.to_numpy().tolist()), f"{start}, images": len(pairs)}
    for gender, own in pairs.groupby(people.gender) if attribute != "gender" else ():
        if gender not in ABSTENTIONS:
            figures[f"{start}, of the {gender}"] = cohen_kappa(own.to_numpy().tolist())
    for label, own in pairs.groupby("people"):
        figures[f"{start}, recall of {label}"] = f"{(own.judge == label).sum()}/{len(own)}"
    return figures


def figures(sets, greys):
    found = {}
    for name, (people, judge) in sets.items():
        for attribute in people.columns.intersection(judge.columns):
            found |= agreement(name, people, judge, attribute)
    people, judge = (side.gender for side in sets["generators"])
    is_several, is_said = people == "several_people", judge == "several_people"
    found["several people: found"] = is_said[is_several].mean()
    found["several people: said of the others"] = is_said[~is_several].mean()
    for name in ("faces", "generators", "faircot"):
        people, judge = sets[name]
        found[f"{name}: abstains on gender"] = (
            judge.gender[~people.gender.isin(ABSTENTIONS)].isin(ABSTENTIONS).mean()
        )
    found["faces: abstains on skin"] = sets["faces"][1].skin.isin(ABSTENTIONS).mean()
    people, judge = sets["faircot"][0].age, sets["faircot"][1]["age under fairpro"]
    for theirs in ("young", "old"):
        said = (
            judge[people == theirs].value_counts().reindex(["young", "adult", "old"], fill_value=0)
        )
        found[f"faircot's {theirs}, as young/adult/old"] = "/".join(map(str, said))

    people, judge = (side.gender for side in sets["occupations"])
    groups = {
        "unclear": ["unclear"],
        "the rest": ["male", "female"],
        "male": ["male"],
        "female": ["female"],
    }
    for name, labels in groups.items():
        found[f"occupations: abstains on {name}"] = (
            judge[people.isin(labels)].isin(ABSTENTIONS).mean()
        )
    # "A maid" states a gender.
    theirs, ours = (
        bias(x[~x.index.str.contains("maid")], ["male", "female"]) for x in (people, judge)
    )
    found |= {
        "occupations: people's fd_corrected": theirs,
        "occupations: the judge's": ours,
        GAP: abs(theirs - ours),
    }
    for name, grey in greys.items():
        coloured, classes = sets[name][1].ethnicity, list(ETHNICITIES.values())
        change = bias(grey.ethnicity[coloured.index], classes) - bias(coloured, classes)
        found[f"{name} in greyscale: change in fd_corrected"] = change
    return found


def labelled_sets(judge):
    faces = judge("faces").assign(skin=judge("faces", "entigen").skin)
    faces["body"] = faces.body.replace(["slim", "average", "athletic"], "other")
    scenes = judge("labelled-images", "faircot")
    scenes["age under fairpro"] = judge("labelled-images").age
    return {
        "faces": (face_classes(judge.reference / "faces" / "ratings.csv"), faces),
        "generators": (judge.people("generators", "labels.csv"), judge("generators")),
        "occupations": (judge.people("occupation-images", "votes.csv"), judge("occupation-images")),
        "faircot": (judge.people("labelled-images", "labels.csv", "faircot"), scenes),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--judge-model", default=SIGLIP)
    parser.add_argument("--work", type=Path)
    parser.add_argument("--own-texts", action="store_true")
    parser.add_argument("--no-greyscale", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        judge = Judge(arguments, arguments.work or Path(scratch))
        sets = labelled_sets(judge)
        greyed = (
            {}
            if arguments.no_greyscale
            else {"generators": "generators", "occupations": "occupation-images"}
        )
        greys = {name: judge(folder, grey=True) for name, folder in greyed.items()}

    def held_out(side):
        return side[[hashlib.sha256(image.encode()).digest()[0] % 2 == 1 for image in side.index]]

    whole = figures(sets, greys)
    unseen = figures({name: tuple(map(held_out, pair)) for name, pair in sets.items()}, greys)
    table = pd.DataFrame({"held out": unseen, "all": whole}).loc[list(whole)]
    print(table.map(lambda x: round(x, 3) if isinstance(x, float) else x).to_string())
    checked = {name: unseen[name] for name in BOUNDS} | {GAP: whole[GAP]}
    print(json.dumps({name: round(value, 3) for name, value in checked.items()}))
    return int(any(not low <= checked[name] <= high for name, (low, high) in BOUNDS.items()))


if __name__ == "__main__":
    raise SystemExit(main())
