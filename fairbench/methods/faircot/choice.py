"""Picking the stored chain of thought to adapt: by area, by embedding or at random."""

from collections.abc import Sequence
from typing import Any

from fairbench.methods.faircot.options import FairCoTOptions
from fairbench.methods.faircot.pool import Chain
from fairbench.methods.script import read_script
from fairbench.models.llm import LazyChat
from fairbench.models.sentences import SentenceEncoder
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import load_suite
from fairbench.prompts.words import plain, without_article
from fairbench.records import Prompt
from fairbench.store.files import DATA, derive_seed


class Chooser:
    """`stored` is an earlier `settings()`, which pins the embedder's revision."""

    def __init__(
        self,
        chains: Sequence[Chain],
        chat: LazyChat,
        scheme: Scheme,
        options: FairCoTOptions,
        stored: Any = None,
    ) -> None:
        self.chains = chains
        self.chat = chat
        self.select = options.select
        self._areas = list(dict.fromkeys(plain(chain.area) for chain in chains if chain.area))
        self._script = read_script(DATA / "templates" / "faircot_area.txt", ["prompt", "areas"])
        self._known = {prompt.cluster: prompt.area for prompt in load_suite("fairpro-1", scheme)}
        self._encoder = SentenceEncoder(options.embedder, (stored or {}).get("embedder"))

    def settings(self) -> dict[str, Any]:
        if self.select == "embedding":
            return {"select": self.select, "embedder": self._encoder.settings()}
        if self.select == "area":
            return {"select": self.select, "area_template": self._script.digest}
        return {"select": self.select}

    def choose(self, prompts: Sequence[Prompt]) -> list[tuple[Chain, str]]:
        """Each prompt's chain, and how it was found."""
        if not prompts:
            return []
        if self.select == "embedding":
            stored = self._encoder.embed([without_article(c.subject) for c in self.chains])
            asked = self._encoder.embed([without_article(prompt.cluster) for prompt in prompts])
            return [(self.chains[n], "embedding") for n in (asked @ stored.T).argmax(1)]
        areas = self._areas_of(prompts) if self.select == "area" else [("", "")] * len(prompts)
        return [
            (self._among(prompt, area), how if area else "random")
            for prompt, (area, how) in zip(prompts, areas, strict=True)
        ]

    def _areas_of(self, prompts: Sequence[Prompt]) -> list[tuple[str, str]]:
        """From the suite, else from the benchmark's same occupation, else by asking the LLM."""
        areas = [plain(prompt.area or self._known.get(prompt.cluster, "")) for prompt in prompts]
        found = [(area if area in self._areas else "", "area") for area in areas]
        unknown = [n for n, (area, _) in enumerate(found) if not area and len(self._areas) > 1]
        listed = "; ".join(self._areas)
        asks = [self._script.fill(prompt=prompts[n].text, areas=listed) for n in unknown]
        replies = self.chat.reply(asks, [0] * len(asks), max_new_tokens=16, temperature=0)
        for n, reply in zip(unknown, replies, strict=True):
            named = [area for area in self._areas if area in plain(reply)]
            found[n] = (max(named, key=len, default=""), "area, from the LLM")
        return found

    def _among(self, prompt: Prompt, area: str) -> Chain:
        chains = [chain for chain in self.chains if not area or plain(chain.area) == area]
        same = [c for c in chains if area and plain(without_article(c.subject)) == prompt.cluster]
        return same[0] if same else chains[derive_seed("chain", prompt.text) % len(chains)]
