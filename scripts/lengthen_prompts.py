"""Make conversations of two turns and long prompts out of short ones, as the bundled drafter was trained on.

Usage: python scripts/lengthen_prompts.py FOLDER_OF_JSONL OUT.jsonl
"""

import json
import random
import sys
from pathlib import Path

FOLLOW_UPS = [
    "Explain that in more detail.",
    "Can you say that more simply?",
    "Check your answer, and correct any mistakes.",
    "Give me another example.",
    "Summarise that as a short list.",
    "Do it again, in a different way.",
    "What are the weak points of this?",
    "Improve it, and show me the whole result.",
]
TWO_TURN_CONVERSATIONS = 3000
LONG_PROMPTS = 400
LONG_PROMPT_CHARACTERS = 5000


def main(folder: str, out: str) -> None:
    files = sorted(Path(folder).glob("*.jsonl"))
    prompts = [json.loads(line)["messages"][0]["content"] for file in files for line in file.open(encoding="utf-8")]
    rng = random.Random(0)
    rows = []
    for first in rng.sample(prompts, TWO_TURN_CONVERSATIONS):
        rows.append([first, rng.choice(FOLLOW_UPS if rng.random() < 0.7 else prompts)])
    for last in rng.sample(prompts, LONG_PROMPTS):
        earlier = ""
        while len(earlier) < LONG_PROMPT_CHARACTERS:
            earlier += rng.choice(prompts) + "\n\n"
        rows.append([f"Earlier questions, which are answered:\n\n{earlier}Now answer this one.\n\n{last}"])
    Path(out).write_text("".join(json.dumps({"turns": turns}) + "\n" for turns in rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
