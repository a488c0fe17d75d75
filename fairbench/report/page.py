"""report.html: one page that works offline, with its plots and metrics saved beside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fairbench import __version__
from fairbench.records import Estimate
from fairbench.report.bias import arrange_bias
from fairbench.report.gallery import build_gallery, find_tiles
from fairbench.report.geneval import arrange_geneval
from fairbench.report.inputs import headline, load_inputs, provenance, request_counts
from fairbench.report.plots import Plotter
from fairbench.report.probes import arrange_probes
from fairbench.report.render import page_file, render
from fairbench.stats import ScoreOptions
from fairbench.stats.scores import estimates
from fairbench.stats.summary import render as render_scores
from fairbench.stats.verdicts import baselines
from fairbench.store.outputs import require_replaceable, write_output
from fairbench.studies.study import Study
from fairbench.tables import Reading

# Under 30 MB, with room for the gallery's controls.
PAGE_BYTES = 28_000_000


@dataclass(frozen=True)
class Report:
    """A page that has been written, with the bias results and the estimates that it shows."""

    page: Path
    results: Study | None
    estimates: list[Estimate]


def write_report(
    paths: Sequence[Path],
    out: Path | None = None,
    *,
    scheme: str | None = None,
    labels: Sequence[Path] = (),
    options: ScoreOptions | None = None,
    reading: Reading | None = None,
    methods: str = "",
) -> Report:
    """Write the page for runs, judged folders, label tables, GenEval folders or probe folders."""
    options = options or ScoreOptions()
    inputs = load_inputs(paths, scheme, labels, reading, options, methods)
    page = page_file(out or inputs.folder, "report.html")
    if page == out and page != inputs.folder / "report.html":
        require_replaceable(page, "report")
    # A second page in one folder must not replace the plots and metrics of the first.
    prefix = "" if page.name == "report.html" else f"{page.stem}-"
    results, evaluations, plotter = inputs.results, inputs.evaluations, Plotter(inputs.miniature)
    rows = estimates(results) if results else []
    bias = arrange_bias(results, rows, evaluations, plotter) if results else None
    tiles = find_tiles(inputs)
    arms = list(dict.fromkeys(tile.arm for tile in tiles))
    fill = partial(
        render,
        "report",
        miniature=inputs.miniature,
        names=inputs.names,
        headline=headline(inputs),
        arms=arms,
        images=len(tiles),
        prompts=len({tile.prompt.text for tile in tiles}),
        bias=bias,
        requests=request_counts(inputs),
        geneval=arrange_geneval(evaluations, options.baseline, plotter) if evaluations else None,
        probes={
            name: arrange_probes(
                found, plotter, f"probe {name}" if len(inputs.probes) > 1 else "probe"
            )
            for name, found in inputs.probes.items()
        },
        provenance=provenance(inputs),
        options=options,
        plots_folder=f"{prefix}plots",
        version=__version__,
    )
    content = fill(gallery=None, data=None)
    if (inputs.runs and tiles) or any(tile.path for tile in tiles):
        compared = baselines(results) if results else {}
        beside = {arm: compared.get(arm, arms[0]) for arm in arms}
        gallery = build_gallery(tiles, beside, page.parent, PAGE_BYTES - len(content))
        content = fill(gallery=gallery, data=gallery.data)

    plotter.save(page.with_name(f"{prefix}plots"))
    if results and len(results.sources) == 1 and inputs.runs and not methods:
        metrics = render_scores(results, rows, "csv")
        write_output(page.with_name(f"{prefix}metrics.csv"), "score table", metrics)
    write_output(page, "report", content)
    return Report(page, results, rows)
