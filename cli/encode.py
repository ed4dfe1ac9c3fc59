"""`triptych encode`, for one prompt or a caption set."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from ..atomic import refuse_existing
from ..configs.recipes import PARTS, TARGETS
from ..errors import TriptychError, quoted
from . import changes
from .shared import (
    SOURCE_HELP,
    Device,
    Part,
    Precision,
    Subfolder,
    Tokenizer,
    anchored,
    load_arguments,
    progress_bar,
    split_part,
)

if TYPE_CHECKING:
    from ..bulk.captions import Captions
    from ..bulk.plan import Plan

_NAMED_AT_MOST = 20  # empty and skipped captions; the rest are only counted


def _by_part(option: str, values: list[str] | None) -> dict[str, Any]:
    named = {}
    for value in values or ():
        part, rest = split_part(value)
        if part is None:
            raise TriptychError(f"{option} {quoted(value)} must start with one of {'=, '.join(PARTS)}=.")
        named[part] = rest
    return named


def _one(plan: "Plan", prompt: str, output: Path | None, show_tokens: bool) -> None:
    from ..bulk.formats import DTYPES
    from ..conditioning import view

    pipeline, controls = plan.pipeline, plan.controls
    if show_tokens:
        typer.echo(view.as_text(view.token_view(pipeline.encoders, pipeline.read(prompt, controls))))
        return
    out = pipeline.encode(prompt, **vars(controls))
    typer.echo("\n".join(out.usage))
    for name, tensor in out.tensors.items():
        typer.echo(f"{name}: {list(tensor.shape)}")
    if output is not None:
        out.save(output, DTYPES[plan.format.dtype])
        typer.echo(f"Wrote {output}")


def _many(plan: "Plan", captions: "Captions", folder: Path, ray: str | None, workers: int | None, anew: bool) -> None:
    from ..bulk import job
    from ..bulk.output import Output
    from ..bulk.ray_runner import RAY_WINDOW, on_ray
    from ..bulk.rows import Row
    from ..notices import gathering

    here, output = plan.on_cpu() if ray else plan, Output(folder, plan.format)
    with (
        on_ray(ray, plan, here, workers) if ray else nullcontext(plan.encode) as encode,
        progress_bar("Encoding") as progress,
        gathering(),  # so that each notice is given once
    ):

        def report(tally: job.Tally, row: Row | None) -> None:
            if row is None:
                progress(tally.encoded + tally.kept + tally.bad, tally.total)
            elif row.error:
                typer.echo(f"Error: {captions.path.name}, {row.where}: {row.error}", err=True)
            elif tally.empty + tally.skipped <= _NAMED_AT_MOST:
                typer.echo(f"Notice: {captions.path.name}, {row.where}: {row.skipped}", err=True)

        tally = job.run(here, captions, output, encode, report, anew, RAY_WINDOW if ray else None)
    typer.echo(
        f"{tally.encoded} encoded, {tally.kept} already done, {tally.bad} bad, {tally.noticed} with notices, "
        f"{tally.empty} empty, {tally.skipped} skipped. See {output.manifest}"
    )
    raise typer.Exit(1 if tally.bad else 0)


def _refuse(given: Mapping[str, object], reason: str) -> None:
    if used := [option for option, value in given.items() if value]:
        raise TriptychError(f"{', '.join(used)}: {reason}")


def _trainer_rows(format: str, target: str, pad_to: int | None, max_token_length: int | None) -> int | None:
    """sd-scripts' --max_token_length counts the 75 tokens of each chunk, which has 77 rows."""
    if max_token_length is None:
        return pad_to
    if (format, target) != ("sd-scripts", "sdxl") or pad_to is not None or max_token_length not in (75, 150, 225):
        raise TriptychError("--max-token-length is 75, 150 or 225, for sd-scripts' sdxl, in place of --pad-to.")
    return None if max_token_length == 75 else max_token_length // 75 * 77


def encode(
    prompt: Annotated[str | None, typer.Argument(help="The prompt, unless --prompts is given.")] = None,
    encoder: Annotated[list[str] | None, Option(help=f"{SOURCE_HELP} Repeatable.")] = None,
    target: Annotated[str | None, Option(help=f"{', '.join(TARGETS)}. For one encoder the default is raw.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A safetensors file; with --prompts, a folder.")
    ] = None,
    syntax: Annotated[str | None, Option(help="comfy, a1111 or plain. Default: plain for sets and diffusers.")] = None,
    weighting: Annotated[str, Option(help="comfy, a1111 or a1111_no_norm.")] = "comfy",
    text: Annotated[list[str] | None, Option(help="One encoder's own prompt, as in t5=TEXT. Repeatable.")] = None,
    strength: Annotated[list[str] | None, Option(help="As in clip_l=0.5; 0 leaves it out. Repeatable.")] = None,
    stand_in: Annotated[str, Option(help="For an encoder that is left out: stock, zeros or empty.")] = "stock",
    template: Annotated[str | None, Option(help="An LLM's instruction with {} in it, or FILE.json#NAME.")] = None,
    layer: Annotated[int | None, Option(help="An LLM's hidden layer, or raw's; -1 is the last.")] = None,
    max_length: Annotated[int | None, Option(help="Cut prompts to this many tokens.")] = None,
    embeddings: Annotated[list[Path] | None, Option(help="A folder for embedding:NAME. Repeatable.")] = None,
    slider: Annotated[
        list[str] | None, Option(help="[PART=]FILE[@WEIGHT], or FOLDER@mood:dark:0.5. Repeatable.")
    ] = None,
    keep_norm: Annotated[bool, Option(help="Restore the activations' norm after sliders.")] = True,
    tokens: Annotated[bool, Option("--tokens", help="Show what each encoder reads, and encode nothing.")] = False,
    part: Part = None,
    subfolder: Subfolder = None,
    tokenizer: Tokenizer = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an existing file, or a set that was made with other settings.")
    ] = False,
    prompts: Annotated[Path | None, Option(help="A text, CSV, JSON or Parquet file, or a dataset's folder.")] = None,
    column: Annotated[str | None, Option(help="Default: the one named prompt, caption or text.")] = None,
    ray: Annotated[str | None, Option(help="Run --prompts on the Ray cluster at this address, or local.")] = None,
    workers: Annotated[int | None, Option(min=1, help="Ray workers. Default: one per GPU, or per machine.")] = None,
    convention: Annotated[str | None, Option(help="Whose numbers to give: comfy, the default, or diffusers.")] = None,
    pad_to: Annotated[int | None, Option(help="Pad or cut to this many rows of the T5, the LLM or else CLIP.")] = None,
    clip_skip: Annotated[int | None, Option(help="A CLIP's layer, counted as the convention counts it.")] = None,
    lora: changes.Lora = None,
    dtype: Annotated[str | None, Option(help="Of the output: fp32, fp16 or bf16. Default: fp32; musubi, bf16.")] = None,
    format: Annotated[str, Option(help="Of a set's files: triptych, sd-scripts or musubi.")] = "triptych",
    encoding: Annotated[str | None, Option(help="Of the captions, as in cp1250. Default: detected.")] = None,
    caption_extension: Annotated[str | None, Option(help="Of a folder's captions. Default: .txt, .caption.")] = None,
    max_token_length: Annotated[int | None, Option(help="As sd-scripts' option, for sdxl: 150 or 225.")] = None,
    apply_t5_attn_mask: Annotated[bool, Option("--apply-t5-attn-mask", help="As sd-scripts' option.")] = False,
    apply_lg_attn_mask: Annotated[bool, Option("--apply-lg-attn-mask", help="As sd-scripts' option.")] = False,
    blend: changes.Blend = None,
    encoder_layer: changes.EncoderLayer = None,
    encoder_device: Annotated[list[str] | None, Option(help="One encoder's, as in t5=cpu. Repeatable.")] = None,
    encoder_precision: Annotated[list[str] | None, Option(help="One encoder's, as in t5=bf16. Repeatable.")] = None,
) -> None:
    """Encode a prompt, or a whole caption set."""
    if (prompt is None) == (prompts is None):
        raise TriptychError("Give either a prompt or --prompts FILE.")
    if prompts is None:
        sources = {"--column": column, "--encoding": encoding, "--caption-extension": caption_extension}
        for_sets = {**sources, "--ray": ray, "--workers": workers, "--format": format != "triptych"}
        _refuse(for_sets, "such options go with --prompts.")
    elif output is None or tokens:
        raise TriptychError("--prompts needs -o FOLDER, and does not take --tokens.")
    for option, value in (("device", device), ("precision", precision)):
        if split_part(value)[0]:
            raise TriptychError(f"--{option} is for all encoders. For one, write --encoder-{option} {value}.")
    if target is None and len(encoder or ()) > 1:
        raise TriptychError(f"Several encoders need a --target: {', '.join(TARGETS[:-1])}.")
    if prompts is None and output is not None and not _is_result(output):
        refuse_existing(output, overwrite)

    from ..bulk.captions import Captions
    from ..bulk.formats import choose_format
    from ..bulk.plan import Plan
    from ..conditioning.prompts import Controls
    from ..conditioning.slots import check_convention, resolve_template

    target = target or "raw"
    file_format = choose_format(format, target, dtype)
    if format != "triptych":
        others = {
            "--convention": convention not in (None, format),
            "--syntax": syntax not in (None, "plain"),
            "--text": text,
            "--strength": strength,
            "--stand-in": stand_in != "stock",
            "--max-length": max_length,
            "--clip-skip": clip_skip,
            "--layer": layer,
            "--encoder-layer": encoder_layer,
            "--pad-to": pad_to and format == "musubi",
        }
        _refuse(others, f"{format} encodes its own way. Leave that out, or use --format triptych.")
        convention = format
    convention = convention or "comfy"
    check_convention(target, convention)
    if format != "sd-scripts" or target == "sdxl":
        _refuse({"--apply-t5-attn-mask": apply_t5_attn_mask}, "that is for --format sd-scripts, with sd3 or flux.")
    if (format, target) != ("sd-scripts", "sd3"):
        _refuse({"--apply-lg-attn-mask": apply_lg_attn_mask}, "that is for --format sd-scripts, with sd3.")
    masks = {"t5": apply_t5_attn_mask, "clip_l": apply_lg_attn_mask, "clip_g": apply_lg_attn_mask}

    syntax = syntax or ("plain" if prompts or convention != "comfy" else "comfy")
    controls = Controls(syntax, weighting, _by_part("--text", text), _by_part("--strength", strength), max_length)
    common = {"subfolder": subfolder, "tokenizer": anchored(tokenizer), "device": device, "precision": precision}
    options = {
        "template": template and resolve_template(template),
        "layer": layer,
        "stand_in": stand_in,
        "embeddings": [folder.absolute() for folder in embeddings or ()],
        "convention": convention,
        "pad_to": _trainer_rows(format, target, pad_to, max_token_length),
        "clip_skip": clip_skip,
    }
    plan = Plan(
        target,
        [load_arguments(source, part, **common) for source in encoder or [""]],
        options,
        controls,
        changes.parsed(blend, lora, encoder_layer, slider, keep_norm),
        devices=_by_part("--encoder-device", encoder_device),
        precisions=_by_part("--encoder-precision", encoder_precision),
        masked=tuple(name for name, masked in masks.items() if masked),
        format=file_format,
    )
    if prompts is not None and output is not None:
        _many(plan, Captions(prompts, column, encoding, caption_extension), output, ray, workers, overwrite)
    else:
        _one(plan, prompt or "", output, tokens)


def _is_result(path: Path) -> bool:
    """An earlier result may be replaced, but not a model or anything else."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            return "cond" in file.keys()  # noqa: SIM118 (not a dict)
    except (OSError, SafetensorError):
        return False
