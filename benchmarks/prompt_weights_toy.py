"""Train a toy diffusion model on coloured shapes, and see what prompt weights and a slider do to its pictures.

COMFY/.venv/bin/python benchmarks/prompt_weights_toy.py COMFY FOLDER

The model is ComfyUI's Qwen-Image class, made tiny, and the encoder is the real SmolLM2-135M, which is downloaded.
No caption that the model is trained on has a weight. FOLDER gets the model, which a second run reuses, and grid.png.
"""

import argparse
import itertools
import math
import time
from pathlib import Path

import torch
import torch.nn.functional as F

import _testbed  # noqa: F401
import comfy_host
from comfy_host import run

ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLOURS = {
    "red": (1, -1, -1),
    "green": (-1, 1, -1),
    "blue": (-1, -1, 1),
    "yellow": (1, 1, -1),
    "purple": (1, -1, 1),
    "white": (1, 1, 1),
}
PALETTE = torch.tensor([*COLOURS.values(), (-1, -1, -1)], dtype=torch.float32)  # the background is last
SHAPES = ("circles", "squares")
CELL, CELLS = 8, 3  # a picture is 3 x 3 shapes of 8 x 8 pixels
STRAY = 0.3  # the chance that a shape takes any colour, and not one of the caption's
SIZES = {
    **{"in_channels": 48, "out_channels": 12, "joint_attention_dim": 576, "num_layers": 4},
    **{"attention_head_dim": 32, "num_attention_heads": 3, "axes_dims_rope": (8, 12, 12)},
}
STEPS, BATCH, SEEDS = 6000, 32, 64
# The first colour is weighted and counted. Each pair gives two prompts, one in each order.
PAIRS = (("red", "blue"), ("green", "purple"), ("yellow", "white"))
WEIGHTS, SLIDER_WEIGHTS = (-1, -0.5, 0, 0.5, 1, 1.5, 2), (-2, -1, 0, 1, 2)


def caption(colours, shape):
    return " ".join(filter(None, ["a picture of", " and ".join(colours), shape]))


def draw(colours, shape):
    """Return a random picture for a caption, as [3, height, width] in -1 to 1."""
    count = CELLS * CELLS
    chosen = torch.randint(len(COLOURS), (count,))
    if colours:
        named = torch.tensor([list(COLOURS).index(colour) for colour in colours])
        chosen = torch.where(torch.rand(count) < STRAY, chosen, named[torch.randint(len(named), (count,))])
    distance = (torch.arange(CELL) - (CELL - 1) / 2).abs()
    across, down = distance[None], distance[:, None]
    inside = torch.hypot(across, down) < 3.3 if shape == "circles" else torch.maximum(across, down) < 3
    cells = PALETTE[torch.where(inside, chosen.view(CELLS, CELLS, 1, 1), -1)]  # [row, column, y, x, 3]
    return cells.permute(4, 0, 2, 1, 3).reshape(3, CELLS * CELL, CELLS * CELL)


def new_model():
    """Its latent is the picture itself, with each 2 x 2 pixels as 12 channels."""
    import comfy.latent_formats

    import tiny_diffusion

    pixels = comfy.latent_formats.LatentFormat()
    pixels.latent_channels, pixels.latent_dimensions = 12, 3
    return tiny_diffusion.build("QwenImage", SIZES, latent_format=pixels)


def train(net, clip):
    """Train by flow matching. The captions of a batch have the same number of tokens, so none is padded."""
    import comfy.model_management

    torch.manual_seed(0)
    by_length = {}
    for count, shape in itertools.product(range(3), SHAPES):
        for colours in itertools.permutations(COLOURS, count):
            rows = encode(clip, caption(colours, shape))[0][0][0].clone()
            by_length.setdefault(len(rows), []).append((colours, shape, rows))
    for name, parameter in net.named_parameters():
        if parameter.ndim > 1 and "_mod." not in name:
            torch.nn.init.xavier_uniform_(parameter)
        else:
            torch.nn.init.constant_(parameter, 1 if parameter.ndim == 1 and name.endswith("weight") else 0)
    net.requires_grad_(True)
    optimiser = torch.optim.AdamW(net.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-3, total_steps=STEPS, pct_start=0.05, cycle_momentum=False
    )
    groups = list(by_length.values())
    chances = torch.tensor([len(group) ** 0.5 for group in groups])
    comfy.model_management.in_training, started = True, time.process_time()
    for step in range(STEPS):
        group = groups[torch.multinomial(chances, 1)]
        batch = [group[index] for index in torch.randint(len(group), (BATCH,))]
        clean = F.pixel_unshuffle(torch.stack([draw(colours, shape) for colours, shape, _ in batch]), 2)[:, :, None]
        noise, level = torch.randn_like(clean), torch.sigmoid(1.2 * torch.randn(BATCH) + 1.2)
        noisy = torch.lerp(clean, noise, level.view(-1, 1, 1, 1, 1))
        loss = F.mse_loss(net(noisy, level, torch.stack([rows for _, _, rows in batch])), noise - clean)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 250 == 0 or step == STEPS - 1:
            minutes = (time.process_time() - started) / 60
            print(f"step {step}: loss {loss.item():.3f}, {minutes:.1f} minutes of processor time", flush=True)
    comfy.model_management.in_training = False
    net.requires_grad_(False)


def encode(clip, text):
    return run("CLIPTextEncode", clip=clip, text=text)[0]


def combined(encoder):
    return run("TriptychCombine", target="raw", llm=encoder)[0]


@torch.inference_mode()
def pictures(model, clip, text):
    """Return a picture for each seed from ComfyUI's sampler, with no negative prompt."""
    import comfy.sample

    side, prompt = CELLS * CELL // 2, encode(clip, text)
    empty = torch.zeros(1, 12, 1, side, side)
    noise = torch.cat([comfy.sample.prepare_noise(empty, seed) for seed in range(SEEDS)])
    arguments = (20, 1.0, "euler", "simple", prompt, prompt, torch.zeros_like(noise))
    return F.pixel_shuffle(comfy.sample.sample(model, noise, *arguments, disable_pbar=True, seed=0)[:, :, 0], 2)


def share(batch, colour):
    """Return, for each picture, the part of its pixels that lie nearest to this colour, in percent."""
    nearest = torch.cdist(batch.flatten(2).mT, PALETTE[None]).argmin(-1)
    return 100 * (nearest == list(COLOURS).index(colour)).float().mean(1)


def measure(name, settings, make):
    """Print a row of the table, and return the pictures of the first prompt. `make` gives a prompt's pictures."""
    cells, shown = [], []
    for setting in settings:
        made = [(pair[0], make(setting, *pair, order)) for pair in PAIRS for order in (1, -1)]
        by_seed = torch.stack([share(batch, colour) for colour, batch in made]).mean(0)
        cells.append(f"{setting}: {by_seed.mean():.1f} ± {by_seed.std() / math.sqrt(SEEDS):.1f}")
        shown.append(made[0][1])
    print(f"{name:18}", " | ".join(cells), flush=True)
    return name, settings, shown


def save_grid(rows, path):
    """Each square holds the first nine seeds."""
    from PIL import Image, ImageDraw, ImageFont

    side, gap, head, font = 3 * (CELLS * CELL + 3) * 2, 14, 50, ImageFont.load_default(15)
    grid = Image.new("RGB", (gap + len(WEIGHTS) * (side + gap), len(rows) * (side + head) + gap), "white")
    for number, (name, settings, batches) in enumerate(rows):
        top = number * (side + head)
        ImageDraw.Draw(grid).text((gap, top + 10), name, "black", font)
        for column, (setting, batch) in enumerate(zip(settings, batches, strict=True)):
            framed = F.pad(batch[:9].clamp(-1, 1), (0, 3, 0, 3), value=1).unflatten(0, (3, 3))
            pixels = ((framed.permute(0, 3, 1, 4, 2).reshape(side // 2, side // 2, 3) + 1) * 127.5).byte().numpy()
            left = gap + column * (side + gap)
            grid.paste(Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST), (left, top + head))
            ImageDraw.Draw(grid).text((left, top + 30), f"w = {setting}", "black", font)
    grid.quantize(64).save(path, optimize=True)


def compare(model, encoder, folder):
    clip = combined(encoder)
    sliders = {
        colour: run("TriptychMakeSlider", encoder=encoder, toward=colour, away=other, name=colour, overwrite=True)[0]
        for colour, other in PAIRS
    }

    def weighted(model, clip, opening=" ("):
        def make(w, colour, other, order):
            return pictures(model, clip, caption([f"({colour}:{w})", other][::order], "circles").replace(" (", opening))

        return make

    def steered(w, colour, other, order):
        moved = run("TriptychApplySlider", encoder=encoder, name="none", weight=w, slider=sliders[colour])[0]
        return pictures(model, combined(moved), caption([colour, other][::order], "circles"))

    print(f"Percent of the picture in the named colour: mean and standard error over {SEEDS} seeds")
    measure("Word left out", ["-"], lambda w, colour, other, order: pictures(model, clip, caption([other], "circles")))
    rows = [
        measure(method, WEIGHTS, weighted(*run("TriptychPromptWeights", model=model, clip=clip, method=method)))
        for method in ("values", "bias")
    ]
    # ComfyUI's own weighting tokenizes each phrase alone. With the space inside the bracket, the tokens stay the same.
    rows.append(measure("Encoder's output", WEIGHTS, weighted(model, clip, "( ")))
    rows.append(measure("Slider", SLIDER_WEIGHTS, steered))
    save_grid(rows, folder / "grid.png")


def main():
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfy", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    snapshot_download(ENCODER, allow_patterns=files, local_dir=folder / "models/text_encoders/smollm2")
    comfy_host.boot(arguments.comfy, folder, "--cpu", "--use-pytorch-cross-attention")
    comfy_host.import_pack()
    encoder = run("TriptychLoadEncoder", name="smollm2", device="auto", precision="auto")[0]
    model, saved = new_model(), folder / "toy.pt"
    net = model.model.diffusion_model
    if not saved.exists():
        train(net, combined(encoder))
        torch.save(net.state_dict(), saved)
    net.load_state_dict(torch.load(saved, weights_only=True))
    compare(model, encoder, folder)


if __name__ == "__main__":
    main()
