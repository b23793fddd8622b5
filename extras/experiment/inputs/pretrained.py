"""The weights of a Hugging Face ViT or DINOv2, in our own model."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diversevit import ViT, ViTConfig, data

from ..files import reading, write
from ..terminal import some

InputError = data.InputError
LUMA = [0.299, 0.587, 0.114]  # how much red, green and blue count in grey

FILES = ["config.json", "preprocessor_config.json", "model.safetensors"]
SUPPORTED = (
    "Supported are ViT and DINOv2 models that `transformers` saved, as config.json "
    "and one model.safetensors"
)
# Their names for the weights, in `transformers` 4 and 5, and ours.
RENAMES = {
    r"^(vit|dinov2)\.": "",
    r"embeddings\.cls_token": "trunk.cls",
    r"embeddings\.position_embeddings": "trunk.position",
    r"embeddings\.patch_embeddings\.projection": "trunk.embed.0",
    r"^(encoder\.)?layers?\.": "trunk.blocks.",
    r"attention\.(attention\.query|q_proj)": "q",
    r"attention\.(attention\.key|k_proj)": "k",
    r"attention\.(attention\.value|v_proj)": "v",
    r"attention\.(output\.dense|o_proj)": "out",
    r"intermediate\.dense|mlp\.fc1": "mlp.0",
    r"output\.dense|mlp\.fc2": "mlp.2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
}
# What `transformers` takes for a field that config.json leaves out.
USUAL: dict[str, Any] = dict(hidden_size=768, num_hidden_layers=12, hidden_act="gelu")
USUAL |= dict(num_attention_heads=12, image_size=224, num_channels=3, qkv_bias=True)
FAMILIES: dict[str, dict[str, Any]] = {
    "vit": USUAL | dict(patch_size=16, layer_norm_eps=1e-12, intermediate_size=3072),
    "dinov2": USUAL | dict(patch_size=14, layer_norm_eps=1e-6, mlp_ratio=4),
}
PIXELS = {"vit": (0.5, 0.5), "dinov2": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])}


def folder_of(name: str, cache: Path | None = None) -> Path:
    """A model's folder. With a `cache`, the Hub is asked only if it is not in there."""
    try:
        import safetensors  # noqa: F401
        from huggingface_hub import snapshot_download
    except ImportError:
        extra = "the extra [pretrained]: pip install huggingface_hub safetensors"
        raise InputError(f"A backbone needs {extra}") from None
    folder = Path(name).expanduser()
    if folder.is_file():
        raise InputError(f"{folder} is a file: give the model's folder. {SUPPORTED}")
    if folder.is_dir():
        return folder
    copy = cache and cache / "backbones" / name.replace("/", "--")
    if copy and (copy / FILES[2]).exists():
        return copy
    try:
        folder = Path(snapshot_download(name, allow_patterns=[*FILES, "*.index.json"]))
    except Exception as error:
        raise InputError(
            f"Could not get the model {name}: {' '.join(str(error).split())} "
            f"Put its {', '.join(FILES)} in a folder, and give that as --backbone."
        ) from error
    if copy:
        for file in FILES:  # the weights come last, and so vouch for the rest
            if (folder / file).exists():
                write(copy / file, (folder / file).read_bytes())
    return folder


def read_config(path: Path) -> dict[str, Any]:
    """config.json with its defaults, if our model can be what it describes."""
    stored = json.loads(path.read_bytes())
    if "model_type" not in stored and "architecture" in stored:
        kind = f"a timm model, {stored['architecture']}"
        raise InputError(f"{path} describes {kind}. {SUPPORTED}")
    family = stored.get("model_type")
    if family not in FAMILIES:
        kind = f"a {family} model, neither a ViT nor a DINOv2"
        raise InputError(f"{path} describes {kind}. {SUPPORTED}")
    stored = FAMILIES[family] | stored
    followed = {
        "hidden_act": stored["hidden_act"] in ("gelu", "gelu_python"),
        "use_swiglu_ffn": not stored.get("use_swiglu_ffn"),
        "num_register_tokens": not stored.get("num_register_tokens"),
        "quantization_config": not stored.get("quantization_config"),
        "pruned_heads": not stored.get("pruned_heads"),
        "patch_size": len(set(data.sides(stored["patch_size"]))) == 1,
        "num_channels": stored["num_channels"] in (1, 3),
    }
    for field, can in followed.items():
        if not can:
            raise InputError(f"{path}: {field} = {stored[field]!r} is not supported")
    return stored


def pixel_scaling(
    path: Path, family: str, channels: int
) -> dict[str, tuple[float, ...]]:
    """The mean and deviation that take pixels in 0 to 1 to those of its training."""
    mean, std = PIXELS[family] if channels == 3 else (0.5, 0.5)
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    if stored.get("do_normalize", True):
        mean, std = stored.get("image_mean", mean), stored.get("image_std", std)
    else:
        mean, std = 0.0, 1.0
    scale = 255
    if stored.get("do_rescale", True):
        scale *= stored.get("rescale_factor", 1 / 255)
    found = {}
    for name, given in (("mean", mean), ("std", std)):
        values = given if isinstance(given, list) else [given] * channels
        if channels == 1 and len(set(values)) == 1:
            values = values[:1]
        if len(values) not in (1, channels) or (name == "std" and not all(values)):
            problem = f"image_{name} = {given} does not fit {channels} channels"
            raise InputError(f"{path}: {problem}")
        found[name] = tuple(value / round(scale, 9) for value in values)
    return found


def read_weights(folder: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    if not (folder / FILES[2]).exists():
        others = {
            "*.index.json": "in shards",
            "*.bin": "as a .bin file",
            "*.pt*": "as a pickle",
        }
        for pattern, how in others.items():
            if found := sorted(folder.glob(pattern)):
                raise InputError(
                    f"{found[0]} holds the weights {how}. {SUPPORTED}: load the model "
                    'there, and call save_pretrained(folder, max_shard_size="50GB")'
                )
        raise InputError(f"{folder / FILES[2]} is missing. {SUPPORTED}")
    return renamed(load_file(folder / FILES[2]), RENAMES)


def renamed(weights: dict[str, Tensor], renames: dict[str, str]) -> dict[str, Tensor]:
    for theirs, ours in renames.items():
        weights = {
            re.sub(theirs, ours, key): tensor.float() for key, tensor in weights.items()
        }
    return weights


def adapt(
    weights: dict[str, Tensor], stored: dict[str, Any], shape: ViTConfig, path: Path
) -> None:
    """Make the weights those of a ViT of this shape, which has no layer scale."""
    patch = shape.patch_size
    # Positions were learnt on a grid, which is resized as a picture would be.
    cls, grid = weights["trunk.position"].tensor_split([1], dim=1)
    learnt = [side // patch for side in data.sides(stored["image_size"])]
    if math.prod(learnt) != grid.shape[1]:
        raise InputError(
            f"{path}: image_size = {stored['image_size']} does not fit the "
            f"{grid.shape[1]} positions in the weights"
        )
    wanted = [side // patch for side in shape.image_size]
    grid = nn.functional.interpolate(
        grid.mT.unflatten(2, learnt), wanted, mode="bicubic"
    )
    weights["trunk.position"] = torch.cat([cls, grid.flatten(2).mT], dim=1)
    # DINOv2 scales each channel after these two maps, which can do that themselves.
    for linear, scale in (
        (".out.", ".layer_scale1.lambda1"),
        (".mlp.2.", ".layer_scale2.lambda1"),
    ):
        for key in list(weights):
            block, found, _ = key.partition(linear)
            if found and block + scale in weights:
                weights[key] = (weights[key].t() * weights[block + scale]).t()
    if (stored["num_channels"], shape.channels) == (1, 3):  # colour turns grey first
        luma = torch.tensor(LUMA).view(3, 1, 1)
        weights["trunk.embed.0.weight"] = weights["trunk.embed.0.weight"] * luma


def shape_of(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of a ViTConfig, from config.json."""
    D, H = stored["hidden_size"], stored["num_attention_heads"]
    if stored["model_type"] == "vit":
        mlp_dim = stored["intermediate_size"]
    else:
        mlp_dim = int(D * stored["mlp_ratio"])
    return {
        "image_size": (224, 224),
        "patch_size": data.sides(stored["patch_size"])[0],
        "dim": D,
        "depth": stored["num_hidden_layers"],
        "heads": H,
        "head_dim": stored.get("head_dim") or D // H,
        "mlp_dim": mlp_dim,
        "channels": stored["num_channels"],
        "qkv_bias": stored["qkv_bias"],
        "eps": stored["layer_norm_eps"],
        "residual": True,
    }


def from_pretrained(name_or_folder: str | Path, **changes: Any) -> ViT:
    """A classifier keeps its classes and image size, unless `changes` give others."""
    folder = folder_of(str(name_or_folder))
    with reading(folder / FILES[0]):
        stored = read_config(folder / FILES[0])
        fields = shape_of(stored)
    with reading(folder / FILES[1]):
        family, channels = stored["model_type"], stored["num_channels"]
        fields |= pixel_scaling(folder / FILES[1], family, channels)
    with reading(folder / FILES[2]):
        weights = read_weights(folder)
    if "trunk.position" not in weights:
        found = f"weights such as {some(weights, 3)}"
        raise InputError(f"{folder / FILES[2]} has {found}. {SUPPORTED}")

    classes, reads = weights.get("classifier.weight", torch.empty(0, 0)).shape
    if classes:
        fields |= {"classes": classes, "image_size": stored["image_size"]}
    if classes and reads != fields["dim"] and "classes" not in changes:
        raise InputError(
            f"The classifier in {folder} reads the mean of the patches too, and ours "
            "reads the class token alone. Give classes=N to start a new one"
        )
    fields |= changes
    fields["image_size"] = data.sides(fields["image_size"])
    shape = ViTConfig(**fields)
    if any(side % shape.patch_size for side in shape.image_size):
        wanted = f"a multiple of this model's patch size, {shape.patch_size}"
        raise InputError(f"--image-size must be {wanted}")

    adapt(weights, stored, shape, folder / FILES[0])
    model = ViT(shape)
    if (classes, reads) == (shape.classes, shape.dim):
        names = stored.get("id2label", {})
        model.classes = [names.get(number, number) for number in model.classes]
    else:
        weights |= model.classifier.state_dict(prefix="classifier.")
    fill(model, weights, stored["num_hidden_layers"], folder)
    return model.eval()


@torch.no_grad()
def fill(model: ViT, weights: dict[str, Tensor], depth: int, folder: Path) -> None:
    """Copy in every weight, and leave none of the blocks' behind."""
    unfit = f"{folder / FILES[0]} does not describe {FILES[2]}"
    blocks = {key.split(".")[2] for key in weights if key.startswith("trunk.blocks.")}
    if len(blocks) != depth:
        problem = f"num_hidden_layers is {depth}, and there are {len(blocks)}"
        raise InputError(f"{unfit}: {problem}")
    if "trunk.blocks.0.q.bias" in weights and not model.config.qkv_bias:
        raise InputError(f"{unfit}: qkv_bias is false, and there are such biases")
    last = f"trunk.blocks.{model.config.depth - 1}."
    for key, parameter in model.named_parameters():
        found = weights.get(key.replace("last.", last))
        if found is None or found.shape != parameter.shape:
            got = "absent" if found is None else tuple(found.shape)
            problem = f"{key} should be {tuple(parameter.shape)}, and is {got}"
            raise InputError(f"{unfit}: {problem}")
        parameter.copy_(found)
