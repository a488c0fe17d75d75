"""Other people's public counts as label tables."""

import csv

from label_tables import save


def fair_diffusion_table(reference, path):
    """Friedrich et al.'s FairFace counts of 153 occupations, without and with Fair Diffusion."""
    with (reference / "fair-diffusion" / "counts.csv").open(encoding="utf-8") as file:
        counts = list(csv.DictReader(file))
    rows = [
        {
            "image": f"{row['method']}/{row['occupation']}/{label}-{number}.png",
            "method": row["method"],
            "prompt": row["occupation"],
            "cluster": row["occupation"],
            "attribute": "gender",
            "label": label,
            # An empty cell keeps every occupation in the bias, even "maid".
            "stated": "",
        }
        for row in counts
        for label in ("male", "female")
        for number in range(int(row[label]))
    ]
    return save(path, rows)
