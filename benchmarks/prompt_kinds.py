"""The prompts of headline.py, by kind."""

import calendar
import colorsys
import heapq
import inspect
import shutil
import statistics
from collections import defaultdict

from longstride.prompts.reading import read_prompts, user_prompt

CHAT = [
    "Why do leaves change colour in autumn?",
    "Suggest a weekend plan for a family visiting Lisbon.",
    "Write a short email that politely declines a meeting.",
]
RENAMES = [
    (colorsys.rgb_to_hsv, "maxc", "largest"),
    (heapq._siftdown, "newitem", "item"),
    (colorsys._v, "hue", "angle"),
]


def rename(function, old, new):
    code = f"```python\n{inspect.getsource(function)}```"
    return f"{code}\nRename `{old}` to `{new}`. Reply with the whole function."


def six():
    """Three chats and three code edits, each a kind of its own."""
    texts = {"chat": CHAT, "code edit": [rename(*change) for change in RENAMES]}
    return {
        f"{kind} {number}": [user_prompt(text)]
        for kind in texts
        for number, text in enumerate(texts[kind], 1)
    }


def code_edits():
    """Short functions of the standard library, each with its first argument to rename."""
    for module in calendar, colorsys, heapq, shutil, statistics:
        for _, function in inspect.getmembers(module, inspect.isfunction):
            names = list(inspect.signature(function).parameters)
            if names and 8 <= len(inspect.getsourcelines(function)[0]) <= 24:
                yield rename(function, names[0], f"given_{names[0]}")


def kinds(path, most):
    """The categories of a file, HumanEval and code edits: at most `most` of each, evenly spread."""
    from human_eval.data import read_problems

    groups = defaultdict(list)
    for prompt in read_prompts(path):
        groups[prompt.category or "other"].append(prompt)
    for problem in read_problems().values():
        text = f"Complete this function.\n```python\n{problem['prompt']}```"
        groups["HumanEval"].append(user_prompt(text))
    groups["code edit"] += [user_prompt(text) for text in code_edits()]
    return {kind: group[:: max(len(group) // most, 1)][:most] for kind, group in groups.items()}
