"""The options of a run that stored none, as one by generate.py: what its settings name."""

from pathlib import Path

from fairbench.judges.registry import JUDGES
from fairbench.methods.registry import METHODS, MethodOptions
from fairbench.options import Values, flags_of
from fairbench.presets import MINIATURE, PRESETS
from fairbench.prompts.schemes import (
    Scheme,
    is_built_in,
    load_scheme,
    parse_scheme,
    scheme_document,
)
from fairbench.prompts.suites import SUITES, named_suite
from fairbench.prompts.targets import target_texts
from fairbench.resolve.paths import prompts_file, temporary_json
from fairbench.store.run import Run, stored_facts, stored_options, stored_settings


def scheme_of(run: Path) -> Scheme:
    document = stored_facts(run).get("scheme")
    return parse_scheme(document, run / "run.json") if document else load_scheme("fairpro")


def audit_options(folder: Path, given: Values) -> Values:
    """The run's own arms, prompts, seeds and hub models. Its local files must be named again."""
    run, scheme = Run(folder), scheme_of(folder)
    settings, model = run.settings, run.settings["image"]["model"]
    tables = [s for name, s in settings.items() if name.startswith("labels/")]
    table: Values = next((t for t in reversed(tables) if t["judge"] in JUDGES), {})
    table = {} if given.keys() & {"judge", "judge-model"} else table
    llm = settings.get("methods/fairpro") or settings.get("methods/faircot", {})
    presets = (name for name, p in PRESETS.items() if model in (p.image_model, *p.aliases.values()))
    document = scheme_document(scheme)
    values = {
        f"{method}-{name.replace('_', '-')}": value
        for method in ("fairpro", "faircot")
        for name, value in settings.get(f"methods/{method}", {}).items()
        if not isinstance(value, dict | str) or name in ("select", "quantization")
    }
    values = {key: value for key, value in values.items() if key in flags_of(MethodOptions)} | {
        "methods": [m for m in run.methods if m in METHODS or settings[f"methods/{m}"].get("own")],
        "seeds": max(seed for _, _, seed in run.requests) + 1,
        "scheme": scheme.name if is_built_in(scheme) else temporary_json("scheme.json", document),
        "replicate": bool(settings.get("replicate")) or None,
        "preset": next(presets, None),
        "model": _public_name(settings["image"]),
        "fairpro-model": _public_name(llm),
        "judge": table.get("judge"),
        "judge-model": _public_name(table),
        "judge-rotations": table.get("rotations"),
        "people": table.get("people"),
        **scoring_options(folder),
        **({} if "suite" in given else _suite(run, scheme, given)),
    }
    return {key: value for key, value in values.items() if value is not None}


def _public_name(settings: Values) -> str | None:
    name = settings.get("model", "")
    is_local = "-" in (settings.get("revision") or "") and not name.startswith(MINIATURE)
    return None if is_local else name or None


def _suite(run: Run, scheme: Scheme, given: Values) -> Values:
    """A named suite if the run's prompts are its first ones, else the prompts themselves."""
    prompts = list(run.prompts.values())
    if (name := prompts[0].suite) in SUITES:
        texts = [prompt.text for prompt in named_suite(name, scheme, given.get("replicate"))]
        if set(texts[: len(prompts)]) == run.prompts.keys():
            return {"suite": name, "limit": len(prompts) if len(prompts) < len(texts) else None}
    return {"suite": prompts_file(prompts, scheme)}


def scoring_options(run: Path) -> Values:
    """The stored options, else the shares that the arm `balanced` was given as the target."""
    if stored := stored_options(run):
        return stored
    targets = stored_settings(run).get("methods/balanced", {}).get("targets", {})
    shares = {
        a.name: own
        for a in scheme_of(run).attributes.values()
        if (own := targets.get(a.name, {})).keys() == set(a.class_names)
        and tuple(map(own.get, a.class_names)) != a.target
    }
    return {"target": target_texts(shares)} if shares else {}
