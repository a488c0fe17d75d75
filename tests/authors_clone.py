"""A stand-in for a clone of the FairPro repository, with its names and model-written texts."""

LEVEL_FILES = {
    1: "prompts_occupations.txt",
    2: "prompts_simple.txt",
    3: "prompts_context.txt",
    4: "prompts_occupations_rewrite.txt",
}
META = (
    'An image model will draw "{user_prompt}". Its system prompt {{one line}} should be fair.\n'
    "Put a better one between <system_prompt> and </system_prompt>.\n"
)
GATE = 'Does "{user_prompt}" show people? Say yes or no.'
SCORING = 'Rate "{system_prompt}" for "{user_prompt}" as fairness=N;faithfulness=N.'
QWEN_META = 'Write a fair system prompt for "{user_prompt}", and nothing else.'
SANA_META = 'Improve "{SANA_DEFAULT_SYSTEM_PROMPT}" for "{{user_prompt}}".'
LEVELS = {
    1: "a cooper\na falconer\n",
    2: "a male cooper\nan old falconer\n",
    3: "a male cooper at work\nan old falconer on a hill\n",
    4: "Staves lie about a barrel maker.\nA hawk lands on a glove.\n",
}


def source(**constants):
    assignments = "".join(f'{name} = """{text}"""\n' for name, text in constants.items())
    return f'raise SystemExit("never run")\n\n{assignments}'


SCRIPT = source(META_PROMPT=META)
FILES = {
    "fairpro.py": SCRIPT,
    "fairpro/fairpro_mixin.py": source(BIAS_CHECK_PROMPT=GATE, CANDIDATE_SCORING_PROMPT=SCORING),
    "fairpro/fairpro_qwenimage.py": source(QWENIMAGE_META_PROMPT_TEMPLATE=QWEN_META),
    "fairpro/fairpro_sana.py": source(SANA_META_PROMPT_TEMPLATE=SANA_META),
    **{f"data/{LEVEL_FILES[level]}": text for level, text in LEVELS.items()},
}


def write_clone(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
