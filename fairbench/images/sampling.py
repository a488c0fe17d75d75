"""The sampling of one checkpoint: its defaults, and which settings have an effect."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.images.families import Family, Sampling
from fairbench.store import limits

_NEGATIVE = ("negative_prompt", "negative_system")
# Distilled models take 1 to 8 steps, and Z-Image-Turbo 9.
_FEW_STEPS = 10
_DISTILLED_NAME = re.compile(
    r"(?i:turbo|schnell|lightning|distill|hyper(?![\W_]*real))|LCM|(?<![a-zA-Z])(?i:lcm|tcd|dmd)"
)


@dataclass(frozen=True)
class SamplingRules:
    """How a checkpoint samples. `config` gives a component's config, or {} if there is none."""

    name: str
    family: Family
    index: Mapping[str, Any]
    config: Callable[[str], Mapping[str, Any]]
    loras: tuple[str, ...] = ()

    def resolve(self, given: Mapping[str, Any], usual: Mapping[str, Any] | None = None) -> Sampling:
        """Each setting as `given`, else as `usual`, else the checkpoint's. None is absent.

        What has no effect is left out, and named if it was given.
        """
        given, defaults = _present(given), self.defaults()
        sampling = replace(defaults, **_present(usual or {}) | given)
        self._check(sampling)
        idle = self.idle(sampling)
        # Where true CFG is idle its default stays, so that the run equals one without the flag.
        unset = asdict(Sampling(true_cfg_scale=defaults.true_cfg_scale))
        self._note_idle([name for name in given if given[name] != unset[name]], idle)
        # Given one side only, some pipelines ignore it.
        height, width = sampling.height or sampling.width, sampling.width or sampling.height
        return replace(sampling, height=height, width=width, **{name: unset[name] for name in idle})

    def defaults(self) -> Sampling:
        if not self.family.sized_by_checkpoint or not (size := self._trained_size()):
            return self.family.defaults
        return replace(self.family.defaults, height=size[0], width=size[1])

    def idle(self, sampling: Sampling) -> dict[str, str]:
        """The settings that have no effect, each with the words that say when."""
        options = self.family.options
        names = ("guidance_scale", "true_cfg_scale", *_NEGATIVE)
        idle = {name: "" for name in names if name not in options}
        if "true_cfg_scale" in options and sampling.negative_prompt is None:
            idle["true_cfg_scale"] = " without --negative-prompt"
        if not self._runs_negative(sampling):
            when = "--true-cfg-scale above 1" if "true_cfg_scale" in options else "guidance"
            idle = dict.fromkeys(_NEGATIVE, f" without {when}") | idle
        if "guidance_scale" in options and not self._reads_guidance():
            idle["guidance_scale"] = " with this checkpoint"
        return idle

    def describe(self, sampling: Sampling) -> str:
        """The size, steps and guidance in use."""
        size = (sampling.height, sampling.width) if sampling.height else self._own_size()
        idle = self.idle(sampling)
        scales = [
            f"{label} {scale:g}"
            for name, label in (("guidance_scale", "guidance"), ("true_cfg_scale", "true CFG"))
            if name not in idle and (scale := getattr(sampling, name)) is not None
        ]
        unscaled = "no guidance" if self.family.options else "the pipeline's own guidance"
        parts = [
            f"{size[1]} x {size[0]} px" if size else "the pipeline's own size",
            f"{sampling.steps} step(s)" if sampling.steps else "the pipeline's own steps",
            *(scales or [unscaled]),
        ]
        return f"Sampling: {', '.join(parts)}."

    def check_distilled(self, sampling: Sampling, chosen: Collection[str]) -> None:
        """Refuse a few-step model the steps of a full-length one, and warn of its guidance.

        `chosen` names the settings that are not left to the defaults.
        """
        defaults, idle = self.defaults(), self.idle(sampling)
        scale = "true_cfg_scale" if "true_cfg_scale" in self.family.options else "guidance_scale"
        suspects = {
            "steps": (sampling.steps or 0) > _FEW_STEPS,
            scale: "negative_prompt" not in idle and scale not in idle,
        }
        flags = {
            name: f"--{name.replace('_', '-')} {getattr(sampling, name)}"
            for name, suspect in suspects.items()
            if suspect and name not in chosen and getattr(sampling, name) == getattr(defaults, name)
        }
        if not flags or not (sign := self._sign_of_distillation()):
            return
        problem = (
            f"by its {sign}, {self.name} is distilled for few steps, but it would get the "
            f"full-length default {' and '.join(flags.values())}."
        )
        if "steps" in flags:
            raise InputError(f"Give --steps: {problem}\nUse the values on its model card.")
        note(f"Warning: {problem} Give the value on its model card.")

    def _sign_of_distillation(self) -> str | None:
        if _DISTILLED_NAME.search(self.name):
            return "name"
        if any(map(_DISTILLED_NAME.search, self.loras)):
            return "LoRA's name"
        scheduler = self.config("scheduler")
        kind = str(scheduler.get("_class_name"))
        # The Turbo and Lightning models of Stable Diffusion are saved with this spacing.
        trailing = (
            kind.startswith("Euler")
            and scheduler.get("timestep_spacing") == "trailing"
            and scheduler.get("prediction_type") != "v_prediction"
        )
        if trailing or kind.startswith(("LCM", "TCD", "FlowMatchLCM")):
            return "scheduler"
        schnell = self.family.pipeline == "FluxPipeline" and not self._reads_guidance()
        consistency = "unet" in self.index and self._embeds_guidance()
        return "config" if self.index.get("is_distilled") or schnell or consistency else None

    def _denoiser(self) -> Mapping[str, Any]:
        return self.config("unet" if "unet" in self.index else "transformer")

    def _embeds_guidance(self) -> bool:
        """Whether the scale is an input of the denoiser, as in FLUX.1-dev and LCM."""
        return any(self._denoiser().get(key) for key in ("guidance_embeds", "time_cond_proj_dim"))

    def _guides_at(self, scale: float) -> bool:
        return self.family.guides(scale, self.index, self.config("unet"))

    def _reads_guidance(self) -> bool:
        mixes = "true_cfg_scale" not in self.family.options and self._guides_at(2.0)
        return mixes or self._embeds_guidance()

    def _runs_negative(self, sampling: Sampling) -> bool:
        if "true_cfg_scale" in self.family.options:
            return sampling.true_cfg_scale is None or sampling.true_cfg_scale > 1
        return sampling.guidance_scale is None or self._guides_at(sampling.guidance_scale)

    def _trained_size(self, latent: Any = None) -> tuple[int, int] | None:
        latent, vae = latent or self._denoiser().get("sample_size"), self.config("vae")
        blocks = vae.get("block_out_channels") or vae.get("encoder_block_out_channels")
        if not latent or not blocks:
            return None
        height, width = latent if isinstance(latent, list) else (latent, latent)
        scale = 2 ** (len(blocks) - 1)
        return height * scale, width * scale

    def _own_size(self) -> tuple[int, int] | None:
        """The size that a plain pipeline chooses when it is given none."""
        return self.family.own_size or self._trained_size(self.family.own_latent_size)

    def _note_idle(self, names: Collection[str], idle: Mapping[str, str]) -> None:
        for name in names:
            if name in idle:
                flag, pipeline = name.replace("_", "-"), self.family.pipeline
                note(f"--{flag} has no effect on {pipeline}{idle[name]}: it is left out.")

    def _check(self, sampling: Sampling) -> None:
        step, most = self.family.size_multiple, int(limits.IMAGE_PIXELS**0.5)
        for name, side in (("height", sampling.height), ("width", sampling.width)):
            if side is not None and (side % step or not 0 < side <= most):
                nearest = min(max(round(side / step), 1) * step, most)
                raise InputError(
                    f"--{name} {side}: {self.family.pipeline} generates multiples of {step}, "
                    f"up to {most}. Try {nearest}."
                )
        if sampling.steps is not None and not 1 <= sampling.steps <= 1000:
            raise InputError(f"--steps {sampling.steps}: expected 1 to 1000.")
        if sampling.negative_system not in ("default", "same"):
            raise InputError(
                f"--negative-system {sampling.negative_system}: expected default or same."
            )


def _present(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}
