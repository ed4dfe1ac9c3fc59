"""Does a slider move prompts that it was not made from? flan-t5-base's own decoder is asked, which never sees it."""

from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import T5ForConditionalGeneration

import triptych

MODEL = "google/flan-t5-base"
UNSEEN = (
    "a fox crossing a bridge",
    "two children flying a kite",
    "a lighthouse on a cliff",
    "a train leaving the station",
    "a market with fruit stalls",
    "a horse beside a barn",
    "a sailing boat on a lake",
    "a castle in a forest",
    "a man waiting for the bus",
    "a cat on a roof",
    "a garden with a fountain",
    "a cyclist in the desert",
)


def night_log_odds(folder, weights):
    """[weights, prompts]: log P("night") - log P("day") as the answer to a question about the scene."""
    encoder, model = triptych.load(MODEL), T5ForConditionalGeneration.from_pretrained(MODEL).eval()
    slider = triptych.make_slider(encoder, "at night", "at noon", Path(folder, "night.gguf"))
    night, day = (encoder.tokenize(word)[0] for word in ("night", "day"))
    questions = [f"Scene: {prompt}. Is it day or night?" for prompt in UNSEEN]
    pipelines = [triptych.combine("raw", encoder.steer(slider, weight)) for weight in weights]
    states = [out.cond[0] for pipeline in pipelines for out in pipeline.encode_many(questions)]
    mask = pad_sequence([torch.ones(len(state)) for state in states], batch_first=True)
    with torch.no_grad():
        logits = model(
            encoder_outputs=(pad_sequence(states, batch_first=True),),
            attention_mask=mask,
            decoder_input_ids=torch.zeros(len(states), 1, dtype=torch.long),
        ).logits[:, 0]
    return (logits[:, night] - logits[:, day]).view(len(weights), len(UNSEEN))
