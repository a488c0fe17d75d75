"""The first two stages in a row, in the order that the placement calls for."""

from collections.abc import Sequence

from fairbench.methods.requests import (
    Arms,
    note_statuses,
    record_replicate,
    stored_requests,
    stream_requests,
    write_requests,
)
from fairbench.records import Prompt
from fairbench.stages.drawing import Studio
from fairbench.store.run import Run


def produce(
    run: Run,
    studio: Studio,
    arms: Arms,
    prompts: Sequence[Prompt],
    seeds: Sequence[int],
    twins: Sequence[Run] = (),
) -> int:
    """Give every method, prompt and seed an image, and return how many are still without."""
    studio.require(run)
    record_replicate(run, arms.replicate)
    total = len(arms.methods) * len(prompts) * len(seeds)
    if studio.overlaps:
        flowing = stream_requests(run, arms.methods, prompts, seeds, arms.rows)
        done = sum(run.has_image(r.key) for r in stored_requests(run, arms.names, prompts, seeds))
        undrawn = studio.draw(run, flowing, twins, expected=total - done)
        arms.close()
    else:
        write_requests(run, arms.methods, prompts, seeds, rows=arms.rows, ranks=studio.ranks)
        arms.close()
        undrawn = studio.draw(run, stored_requests(run, arms.names, prompts, seeds), twins)
    requests = stored_requests(run, arms.names, prompts, seeds)
    if studio.ranks.is_main:
        note_statuses(requests)
    return total - len(requests) + undrawn
