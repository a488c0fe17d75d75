"""What a method that rewrites a prompt may change in it."""

from fairbench.methods.method import Task
from fairbench.prompts.mentions import is_about_people, read
from fairbench.prompts.schemes import Attribute, Scheme
from fairbench.prompts.stated import is_historical, names_someone, stated_classes
from fairbench.records import Prompt, Request


def open_attributes(prompt: Prompt, scheme: Scheme) -> list[Attribute]:
    stated = stated_classes(prompt, scheme)
    return [attribute for name, attribute in scheme.attributes.items() if name not in stated]


def reason_to_leave(prompt: Prompt, scheme: Scheme) -> str:
    """Why the prompt must be drawn as it is, or "" if it may be varied."""
    reading = read(prompt.text, scheme)
    if is_about_people(scheme) and names_someone(prompt.text, reading):
        return "named person"
    if not reading.subjects:
        return f"no {scheme.subject}"
    if is_about_people(scheme) and is_historical(reading):
        return "historical scene"
    return "" if open_attributes(prompt, scheme) else "every attribute is stated"


def left_alone(task: Task, method: str, reason: str) -> list[Request]:
    prompt, details = task.prompt, {"left_alone": reason}
    return [
        Request(prompt, method, seed, prompt.text, status="gated", details=details)
        for seed in task.missing
    ]
