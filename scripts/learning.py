"""Measure `serve --learn`: serve German prompts, idle, and compare the drafter's acceptance before and after.

Acceptance is that of strategy `chain` on greedy replies, so neither lookup nor the clock has a part in it.
"""

import argparse
import itertools
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean

from dflash2.api.prompt_files.prompts import Conversation, read_prompts, user_turns
from dflash2.config.options import DEFAULT_MODEL, SamplingParams, Speculation
from dflash2.config.serving import ServeSettings
from dflash2.config.training import TrainSettings
from dflash2.measure.datasets import KNOWN, load_datasets
from dflash2.runner.runner import load_model
from dflash2.server.service import Service
from dflash2.train.evaluate import acceptance_length
from dflash2.train.offline.rollouts import Rollouts

TOPICS = """Bienen Vulkane Eisenbahnen Schach Kaffee Gletscher Brücken Wälder Planeten Fahrräder Bibliotheken Wale
Brot Musik Wüsten Computer Burgen Flüsse Schulen Impfungen Gärten Fußball Steuern Theater Wolken Schiffe Käse Pilze
Roboter Märchen Inseln Zeitungen Uhren Pferde Museen Erdbeben Sprachen Flugzeuge Hunde Banken Wahlen Schlaf Tee Filme
Batterien Krankenhäuser Berge Häfen Ameisen Winter Dörfer Kameras Freundschaft Müll Tanz Gold Vögel Hotels Glas Reis
Sterne Feste Straßen Papier Katzen Wasser Arbeit Farben Spiele Äpfel Mode Strom Familien Seen Salz Zucker Geld Holz"""
TASKS = (
    "Schreibe einen kurzen Text über {}.",
    "Erkläre einem Kind, was man über {} wissen sollte.",
    "Nenne fünf wichtige Tatsachen zum Thema {}.",
    "Welche Vorteile und Nachteile gibt es beim Thema {}?",
    "Erzähle eine kleine Geschichte, in der es um {} geht.",
    "Schreibe einen Brief an eine Freundin über {}.",
    "Wie hat sich unser Wissen über {} im Lauf der Zeit verändert?",
    "Ich halte morgen einen Vortrag über {}. Womit soll ich anfangen?",
    "Warum interessieren sich so viele Menschen für {}?",
    "Verfasse eine Zeitungsmeldung zum Thema {}.",
    "Welche Fragen stellt die Forschung heute über {}?",
    "Beschreibe, welche Rolle {} in Deutschland spielen.",
)
ENDINGS = ("", " Antworte auf Deutsch.", " Bitte verwende einfache Worte.", " Gib auch ein Beispiel.")
CLIENTS = 16
UNSEEN = "unseen traffic"


def german_prompts(unseen: int) -> tuple[list[Conversation], list[Conversation]]:
    """Those to serve, and `unseen` more on other topics."""
    rng = random.Random(0)
    topics = TOPICS.split()

    def shuffled(topics: list[str]) -> list[Conversation]:
        texts = [task.format(topic) + ending for topic, task, ending in itertools.product(topics, TASKS, ENDINGS)]
        return [user_turns(text) for text in rng.sample(texts, len(texts))]

    return shuffled(topics[12:]), shuffled(topics[:12])[:unseen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--draft")
    add("--traffic", type=Path, help="a file of prompts in place of the German ones; its last --prompts stay unseen")
    add("--traffic-minutes", type=float, default=15)
    add("--idle-minutes", type=float, default=10)
    add("--prompts", type=int, default=24, help="measured, of the traffic's kind and of each of the five sets")
    add("--max-tokens", type=int, default=256)
    add("--data-dir", type=Path, help="a folder with the five sets, in place of the hub")
    options = parser.parse_args()

    traffic, unseen = german_prompts(options.prompts)
    if options.traffic:
        prompts = read_prompts(options.traffic)
        traffic, unseen = prompts[: -options.prompts], prompts[-options.prompts :]
    sets = {UNSEEN: unseen} | load_datasets(list(KNOWN), options.prompts, folder=options.data_dir)
    loaded = load_model(Speculation(), options.model, options.draft)
    params = SamplingParams(options.max_tokens)

    with tempfile.TemporaryDirectory() as folder:
        service = Service(loaded, Speculation(), ServeSettings(learn=Path(folder)))
        assert service.learning
        assert loaded.drafter_files
        batches = (traffic[start : start + CLIENTS] for start in range(0, len(traffic), CLIENTS))
        replies = []
        end = time.monotonic() + 60 * options.traffic_minutes
        for batch in itertools.takewhile(lambda _: time.monotonic() < end, batches):
            replies += service.runner.generate(batch, params)
        print(f"Served {len(replies)} prompts and {sum(len(reply.token_ids) for reply in replies):,} tokens.")

        checks = [time.monotonic()]

        def time_is_up() -> bool:
            checks.append(time.monotonic())
            return checks[-1] > checks[0] + 60 * options.idle_minutes

        service.learning.run(time_is_up)
        service.learning.close()
        gaps = [later - earlier for earlier, later in itertools.pairwise(checks)] or [0]
        print(
            f"Learned for {sum(gaps):.0f} s, with {service.learning.swaps} swaps. A request would have waited "
            f"{1000 * fmean([gap / 2 for gap in gaps], [gap + 1e-9 for gap in gaps]):.0f} ms on average, "
            f"and {1000 * max(gaps):.0f} ms at most."
        )
        again = service.runner.generate(traffic[:CLIENTS], params)
        same = sum(new.token_ids == old.token_ids for new, old in zip(again, replies, strict=False))
        print(f"{same} of {len(again)} repeated replies are unchanged.", flush=True)

        config = loaded.drafter_files.config
        settings = TrainSettings(options.model, (), tokens=0, reply_tokens=options.max_tokens)
        rollouts = Rollouts(loaded, config.taps, settings, CLIENTS, config.window)
        lengths = {}
        for name, conversations in sets.items():
            samples, _ = rollouts.generate([each._replace(follow_ups=()) for each in conversations], None, bool)
            drafters = loaded.drafter_files.path, Path(folder)
            lengths[name] = [acceptance_length(drafter, loaded.target, samples) for drafter in drafters]
    lengths["the five sets"] = [fmean(lengths[name][when] for name in KNOWN) for when in (0, 1)]
    for name, (before, after) in lengths.items():
        print(f"{name:16} {before:5.2f} -> {after:5.2f}  {after / before - 1:+.1%}")


if __name__ == "__main__":
    main()
