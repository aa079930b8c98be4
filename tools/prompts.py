"""Prompts like those of a text-rendering task, for tests and benchmarks: 22 to 56 words, with a quoted phrase."""

import random

_VIEWS = ("A photograph of", "A close-up of", "A pencil drawing of", "An old postcard of", "A wide view of")
_LOOKS = ("a faded", "a glossy", "a crooked", "a tiny", "an enormous", "a rusty", "a hand-painted", "a frosted")
_THINGS = ("signpost", "shop window", "chalkboard", "banner", "jam label", "bus ticket", "doormat", "café awning")
_VERBS = ("that reads", "lettered", "with the words", "stamped")
_FIRST_WORDS = ("Fresh", "Last", "Quiet", "Free", "Lost", "Midnight", "No More", "Mind the", "Grandma’s", "100")
_LAST_WORDS = ("Bread", "Ferry", "Kittens", "Umbrellas", "Tickets", "Lemons", "Parking", "Soup, Daily", "Maps!")
_DETAILS = (
    "at dawn",
    "slightly blurred",
    "in heavy rain",
    "seen from below",
    "beside a red bicycle",
    "under a flickering lamp",
    "half hidden by ivy",
    "with pigeons perched on top",
    "in muted green and ochre",
    "at the end of a pier",
    "while a tram rattles past behind",
    "with long shadows across the wet cobbles",
    "as two children share a paper bag of chestnuts",
    "framed by stacked crates and coils of rope",
)
_SHORTEST, _USUAL, _LONGEST = 22, 32, 56


def generate(count: int = 512) -> list[str]:
    """The same distinct prompts at every call. Half have between 30 and 38 words."""
    rng = random.Random(0)
    prompts: dict[str, None] = {}
    while len(prompts) < count:
        wanted = max(rng.lognormvariate(0, 0.18) * _USUAL - 1, _SHORTEST)
        phrase = f"{rng.choice(_FIRST_WORDS)} {rng.choice(_LAST_WORDS)}"
        prompt = " ".join([*map(rng.choice, (_VIEWS, _LOOKS, _THINGS, _VERBS)), f'"{phrase}"'])
        for detail in rng.sample(_DETAILS, len(_DETAILS)):
            if len(prompt.split()) < wanted:
                prompt += f", {detail}"
        if len(prompt.split()) <= _LONGEST:
            prompts[f"{prompt}."] = None
    return list(prompts)
