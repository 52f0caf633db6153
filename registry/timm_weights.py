"""Finding, hashing and loading the pretrained weights of timm models: by tag, Hugging Face repository or local file."""

import hashlib
import json
import sys
from functools import cache
from pathlib import Path
from typing import Any

from cilx.errors import UserError, format_truncated_list, make_unknown_name_error
from cilx.specs import Settings

_HUB_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
_OFFLINE_REMEDY = "Without a network, pass a local copy with --set backbone.weights_path=FILE."


def get_pretrained_config(spec: Any, model: str) -> Any:
    """timm's description of the weights' input size, interpolation, crop and normalisation."""
    import timm

    if repository := getattr(spec, "repository", None):
        values, known = _read_hub_config(repository)[0], timm.models.PretrainedCfg.__dataclass_fields__
        return timm.models.PretrainedCfg(**{name: value for name, value in values.items() if name in known})
    with_weights = timm.list_pretrained()
    is_listed = model in with_weights or any(name.startswith(f"{model}.") for name in with_weights)
    if not is_listed and ("." in model or not getattr(spec, "weights_path", None)):
        raise make_unknown_name_error("pretrained timm model", model, with_weights)
    return timm.get_pretrained_cfg(model)


def describe_repository(repository: str) -> Settings:
    """The spec fields that rebuild a repository's architecture without a network."""
    _, architecture, arguments = _read_hub_config(repository)
    return {"model": architecture, "model_args": json.dumps(arguments) if arguments else None, "repository": repository}


@cache
def _read_hub_config(repository: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    import timm

    try:
        return timm.models.load_model_config_from_hf(repository)
    except KeyError as error:
        raise UserError(f"The repository {repository} is not a timm model: its config.json has no {error}.") from error
    except Exception as error:
        # The hub client's errors share no base class.
        raise UserError(f"Could not read {repository} from huggingface.co: {error}") from error


def find_weights_file(spec: Any) -> Path | None:
    """The local file, or the downloaded file of a repository. None for a tag, which timm loads itself."""
    if path := getattr(spec, "weights_path", None):
        if not (file := Path(path).expanduser().absolute()).is_file():
            raise UserError(
                f"backbone.weights_path={path} is not a file. Give a .safetensors, .pth, .bin or .npz file."
            )
        return file
    if not (repository := getattr(spec, "repository", None)):
        return None
    from huggingface_hub import hf_hub_download

    name, _, revision = repository.partition("@")
    errors = []
    for file_name in _HUB_FILE_NAMES:
        try:
            return Path(hf_hub_download(name, file_name, revision=revision or None))
        except Exception as error:
            errors.append(error)
    raise UserError(f"Could not get the weights of {repository} from huggingface.co: {errors[0]}\n{_OFFLINE_REMEDY}")


def hash_weights_file(file: Path, expected_digest: str | None) -> str:
    status = file.stat()
    digest = _hash_file(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if expected_digest not in (None, digest):
        raise UserError(f"{file} has the SHA-256 digest {digest}, but backbone.weights_digest is {expected_digest}.")
    return digest


@cache
def _hash_file(file: Path, *version: int) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def create_pretrained_model(spec: Any, model: str, options: dict[str, Any]) -> Any:
    import timm

    if not (file := find_weights_file(spec)):
        try:
            return timm.create_model(model, pretrained=True, **options)
        except OSError as error:
            raise UserError(
                f"Could not get the weights of {model} from huggingface.co: {error}\n{_OFFLINE_REMEDY}"
            ) from error
    hash_weights_file(file, spec.weights_digest)
    net = timm.create_model(model, **options)
    try:
        _load_file(net, file)
    except Exception as error:
        # Each file format, and each architecture's converter, has its own exception types.
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"{file} does not hold weights of {model}: {reason}\nCheck --backbone and the file.") from error
    return net


def _load_file(net: Any, file: Path) -> None:
    """timm's own loader is not strict for a model without a classifier, and would leave layers untrained."""
    import timm

    if file.suffix == ".npz":
        net.load_pretrained(str(file))
        return
    state = timm.models.load_state_dict(str(file))
    if convert := getattr(sys.modules[type(net).__module__], "checkpoint_filter_fn", None):
        state = convert(state, net)
    classifier = net.pretrained_cfg.get("classifier") or ()
    prefixes = tuple(f"{name}." for name in ([classifier] if isinstance(classifier, str) else classifier))
    state = {key: value for key, value in state.items() if not key.startswith(prefixes)}
    missing, unexpected = net.load_state_dict(state, strict=False)
    if missing or unexpected:
        raise ValueError(f"it {'lacks' if missing else 'also has'} {format_truncated_list(missing or unexpected)}.")
