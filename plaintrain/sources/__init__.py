"""What --model names: a folder, a run or a hub id, holding a model or an adapter for one."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from plaintrain.caching import checksum, hub
from plaintrain.cli import Args, unused
from plaintrain.context import context
from plaintrain.messages import UserError
from plaintrain.reading import read_json
from plaintrain.tensor_files import Weights, read_tensors, weight_files

HELD = "inputs"  # the folder in which a run keeps the checkpoints that it began from
MODEL_FILES = ("*.json", "*.jinja", "merges.txt", "*model*.safetensors")
# peft's settings. Any other that is switched on changes what the adapter means, or may, and is refused.
HONOURED = "r lora_alpha lora_dropout bias use_rslora use_dora rank_pattern alpha_pattern modules_to_save"
LAYER_CHOOSERS = ["exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"]
HARMLESS = """
    peft_version auto_mapping base_model_name_or_path revision inference_mode target_modules fan_in_fan_out
    megatron_config megatron_core qalora_group_size runtime_config eva_config ensure_weight_tying
"""  # the last is for the trainers to check, which know what is tied
ALLOWED_VALUES: dict[str, list] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"],  # the others have a head of their own
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal", "nora"],  # the others change the base, or what trains
}


@dataclasses.dataclass
class Source:
    """A model's folder, and perhaps an adapter for it."""

    name: str  # by which an adapter's config refers to this model
    folders: list[Path]  # the adapter's, if any, then the model's
    config: dict
    weights: Weights
    adapter: dict | None = None  # peft's adapter_config.json

    def file(self, name: str) -> Path | None:
        return next((folder / name for folder in self.folders if (folder / name).exists()), None)


def checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))


def newest_or_itself(folder: Path) -> Path:
    """A run's folder stands for its newest checkpoint."""
    return next(iter(checkpoints(folder)), folder)


def find_folder(name: str, flag: str, patterns: Sequence[str] = MODEL_FILES, places: dict | None = None) -> Path:
    """A local folder, the newest checkpoint of a run, or a download from the Hugging Face hub.

    The run that is resumed, or the one that an adapter comes from, knows in `places` what the name meant to it.
    """
    path = Path(name).expanduser()
    known = (context.places | (places or {})).get(name)
    if (known and known.is_dir()) or path.is_dir():
        context.opened[name] = known if known and known.is_dir() else newest_or_itself(path)
        return context.opened[name]
    hub_id = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@([\w./-]+))?", name)
    if not hub_id or known or ("/" in hub_id[1] and Path(hub_id[1]).parent.is_dir()):
        raise UserError(f"{flag} {name}: there is no such folder")
    excuse = f"{flag} {name}: no such folder, and"
    return hub.snapshot(hub_id[1], excuse, hub_id[2], allow_patterns=list(patterns), ignore_patterns=["onnx/*"])


def places_in(run: Path) -> dict[str, Path]:
    """Where a run found the models that it was given, or keeps them."""
    stored = read_json(run / "flags.json") if (run / "flags.json").is_file() else {}
    return {name: run / place for name, place in stored.get("places", {}).items()}


def name_for_others(name: str) -> str:
    """Of a base, for a checkpoint that may be published: as it was typed, or else the run's own copy of it."""
    place = context.places.get(name)
    return str(place) if place and place.parent.name == HELD and place.name.startswith("checkpoint-") else name


def check_checksums(folder: Path) -> None:
    """Of a checkpoint of ours. Another library's Trainer writes a file of this name too, with none."""
    file = folder / "trainer_state.json"
    for name, value in (read_json(file).get("checksums", {}) if file.exists() else {}).items():
        if name != "optimizer.safetensors" and not ((folder / name).exists() and checksum(folder / name) == value):
            advice = f"Use another checkpoint or, if you have changed it on purpose, delete its {file.name}"
            raise UserError(f"{folder} is damaged: {name} is not as it was written. {advice}")


@contextmanager
def finding_the_base(adapter: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        advice = f"If the base of {adapter} has moved, say where to with --load-base-model"
        raise UserError(f"{error}. {advice}") from error


def open_model(
    name: str, flag: str = "--model", base: str | None = None, weights: bool = True, places: dict | None = None
) -> Source:
    """Find a model, or an adapter and its `base`, and read the config. No weights are loaded yet."""
    folder = find_folder(name, flag, MODEL_FILES if weights else MODEL_FILES[:-1], places)
    if weights:
        check_checksums(folder)
    found = read_weights(folder)
    if (folder / "adapter_config.json").exists():
        if weights and not found:
            raise UserError(f"{flag} {name} has no adapter_model.safetensors; save it again with save_pretrained")
        adapter = stored_adapter(read_json(folder / "adapter_config.json"), found, folder)
        places = {} if base else places_in(folder.parent)
        base = base or hub.at_revision(str(adapter.get("base_model_name_or_path")), adapter.get("revision"))
        with finding_the_base(folder):
            under = open_model(base, f"the base of {flag}", weights=weights, places=places)
        return Source(under.name, [folder, *under.folders], under.config, under.weights | found, adapter)
    if not (folder / "config.json").exists():
        raise UserError(f"{flag} {name} has no config.json; give a Hugging Face model folder or a checkpoint")
    if weights and not found:
        raise UserError(f"{flag} {name} has no .safetensors weights; save it again with save_pretrained")
    return Source(lasting_name(name), [folder], read_config(folder), found)


def read_config(folder: Path) -> dict:
    config = read_json(folder / "config.json")
    if config.get("quantization_config"):
        problem = f"{folder} is stored quantised ({config['quantization_config'].get('quant_method')})"
        raise UserError(
            f"{problem}; give the model that it was made from. Where a trainer has --bits, that quantises it"
        )
    return config


def lasting_name(name: str) -> str:
    """A hub id less its revision, as other libraries want it."""
    return name if name in context.opened else name.partition("@")[0]


def stored_adapter(config: dict, weights: Weights, where: Path) -> dict:
    """peft has many ways to choose layers. The tensors say which they came to."""
    known = [*HONOURED.split(), *LAYER_CHOOSERS, *HARMLESS.split()]
    for name, value in config.items():
        if value and name not in known and value not in ALLOWED_VALUES.get(name, []):
            problem = f"{where} is a kind of adapter other than plain LoRA or DoRA: it has {name} = {value!r:.80}"
            raise UserError(f"{problem}; merge it with peft first")
    ending = ".lora_A.weight"
    layers = sorted(name.removesuffix(ending) for name in weights if name.endswith(ending))
    return config | dict.fromkeys(LAYER_CHOOSERS) | {"target_modules": layers}


def read_weights(folder: Path | None) -> Weights:
    """The model or adapter tensors in a folder, in one file or many, under our names for them."""
    if not folder:
        return {}
    stored = read_tensors(*weight_files(folder))
    return {our_name(name): read for name, read in stored.items()}


def our_name(name: str) -> str:
    """Undoes peft's prefix, and its own name for an embedding's factors."""
    name = name.removeprefix("base_model.model.")
    return re.sub(r"lora_embedding_(.)$", r"lora_\1.weight", name)


def adapter_config(args: Args, base: str | None, stored: dict | None, default_targets: list[str]) -> dict | None:
    """The adapter that --model already has, a new one from the flags, or None."""
    flags = ["lora_alpha", "lora_target_modules"]
    if stored:
        unused(args, "as --model is an adapter, which keeps its own shape", "lora_rank", *flags)
        dropout = {"lora_dropout": args.lora_dropout} if "lora_dropout" in args.given else {}
        return stored | {"base_model_name_or_path": base} | dropout
    if not args.lora_rank or not args.training:
        unused(args, "without --lora-rank", "lora_dropout", *flags)
        return None
    if base is None:
        raise UserError("--lora-rank adapts a trained model; give --model a folder or hub id")
    words = args.lora_target_modules or default_targets
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": args.lora_rank,
        "lora_alpha": 2 * args.lora_rank if args.lora_alpha is None else args.lora_alpha,
        "lora_dropout": args.lora_dropout,
        "target_modules": [name for name in ",".join(words).split(",") if name],
        "bias": "none",
    }
