"""What the examples of published language models share: their files, their prompt, and generating."""

import importlib.util
import json
import logging
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import hpctensor as ht
from hpctensor.examples import console
from hpctensor.examples.transformer import generate

T = TypeVar("T")

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
#: The small files that go with the weights, of which a model may lack all but the first two.
SETTINGS = (
    "config.json", "tokenizer.json", "generation_config.json", "tokenizer_config.json",
    "special_tokens_map.json", "chat_template.jinja",
)  # fmt: skip


def require(extra: str, *modules: str) -> None:
    """Say which extra brings a module that is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ValueError(f'needs {module}: pip install "hpctensor[{extra}]"')


def locate(model: str, read_config: Callable[[Path], Any], extra: str) -> Path:
    """Return the folder with a model's files, downloading them if it is a name on the hub."""
    is_folder = os.path.isdir(model)
    require(extra, "safetensors", "tokenizers", *["huggingface_hub"] * (not is_folder))
    if not is_folder and (os.path.isabs(model) or model[:1] in ".~" or os.path.exists(model)):
        raise ValueError(f"{model!r} is not a folder")
    folder = Path(model)
    if not is_folder:
        from huggingface_hub import snapshot_download

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        # The settings come first, so that the weights of another kind of model are never fetched.
        for files in (SETTINGS[:1], (*SETTINGS, INDEX, "model*.safetensors")):
            try:
                folder = Path(snapshot_download(model, allow_patterns=list(files)))
            except Exception as error:
                reason = " ".join(str(error).split())
                raise ValueError(
                    f"{model!r} is no folder, and can't be fetched: {reason}"
                ) from None
            read_config(folder)
    needed = [*SETTINGS[:2], _weights_in(folder).name]
    if missing := [name for name in needed if not (folder / name).is_file()]:
        raise ValueError(f"the model {model!r} lacks {' and '.join(missing)}")
    return folder


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Return the object in a file. One that is optional counts as empty if it is missing."""
    try:
        return {} if optional and not path.exists() else dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"can't read {path}: {error}") from None


def check_settings(
    path: Path, given: Mapping[str, Any], expected: Mapping[str, tuple[Any, ...]], family: str
) -> None:
    """Refuse the settings that would change the arithmetic."""
    for key, values in expected.items():
        if given.get(key, values[0]) not in values:
            known = " or ".join(map(repr, values))
            raise ValueError(f"{path} has {key} {given[key]!r}, but {family} has {known}")


def sizes(path: Path, given: Mapping[str, Any], *keys: str) -> list[int]:
    """Return settings that must be positive integers."""
    if bad := [key for key in keys if not (isinstance(given.get(key), int) and given[key] > 0)]:
        raise ValueError(f"{path} needs a positive integer for {', '.join(bad)}")
    return [given[key] for key in keys]


def _weights_in(folder: Path) -> Path:
    """Return the file with the weights, or the index of several."""
    indexed = (folder / INDEX).is_file() and not (folder / WEIGHTS).is_file()
    return folder / (INDEX if indexed else WEIGHTS)


class Weights:
    """The arrays in a model's files. Collective: a rank that can't see them makes all raise."""

    def __init__(self, folder: Path, mesh: ht.ProcessMesh) -> None:
        self._path, self._mesh = _weights_in(folder), mesh
        if not all(mesh.comm.allgather(self._path.is_file())):
            raise ValueError(f"not every rank can see {folder}: put it on a shared file system")
        self.arrays: dict[str, Any] = on_first(mesh, ht.io.describe, self._path)["arrays"]

    def read(self, name: str, shape: tuple[int, ...], layout: Any) -> ht.DTensor:
        """Read an array that has to have a shape. Each rank reads only its part."""
        if self.arrays.get(name, {}).get("shape") != shape:
            raise ValueError(
                f"{self._path} lacks the {name!r} of shape {shape} that config.json implies"
            )
        return ht.load(self._path, self._mesh, layout, name=name)


def on_first(mesh: ht.ProcessMesh, work: Callable[..., T], *args: Any) -> T:
    """Do work on the first rank, and give all its result or its complaint."""
    outcome: Any = None
    if mesh.rank == 0:
        try:
            outcome = work(*args), None
        except (ValueError, OSError) as error:
            outcome = None, str(error)
    result, complaint = mesh.comm.bcast(outcome)
    if complaint is not None:
        raise ValueError(complaint)
    return result  # type: ignore[no-any-return]


def read_tokenizer(folder: Path) -> Any:
    """Return a model's tokenizer, which works on UTF-8 bytes and so takes any language."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    except Exception as error:  # The library raises nothing more specific.
        raise ValueError(f"can't read {folder / 'tokenizer.json'}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def tokens_of(tokenizer: Any, text: str, vocabulary: int, *, special: bool = True) -> list[int]:
    """Return a text's tokens, with the ``special`` ones that the model expects at its start."""
    ids: list[int] = tokenizer.encode(text, add_special_tokens=special).ids
    if max(ids, default=0) >= vocabulary:
        raise ValueError(f"the tokenizer has more tokens than the model's {vocabulary}")
    return ids


def encode(tokenizer: Any, prompt: str, config: Any, *, special: bool = True) -> list[int]:
    """Return a prompt's tokens, which must leave the model room for another."""
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise ValueError("the prompt is not valid UTF-8")
    ids = tokens_of(tokenizer, prompt, config.vocabulary, special=special)
    if not ids:
        raise ValueError("the prompt is empty")
    if len(ids) >= config.context:
        raise ValueError(
            f"the prompt is too long: it has {len(ids)} tokens, and the model takes {config.context - 1}"
        )
    return ids


def parser_for(name: str, description: str | None, model: str, family: str) -> console.Parser:
    """Return a parser with the arguments for generating."""
    parser, prompt = console.Parser(name, description), "The best thing about a supercomputer is"
    parser.add_argument("--model", default=model, metavar="NAME_OR_FOLDER", help=family)
    parser.add_argument("--prompt", default=prompt, metavar="TEXT", help="a text")
    parser.add_argument("--tokens", type=console.at_least(1), default=30, help="the most to add")
    return parser


def continue_prompt(
    model: Any, prompt: list[int], count: int, stop: Any, text: Callable[[list[int]], str]
) -> None:
    """Print the text of the tokens that follow a prompt, and check their logits against a full pass."""
    mesh, start = next(model.parameters()).mesh, time.perf_counter()
    made, logits = generate(model, prompt, min(count, model.config.context - len(prompt)), stop)
    seconds = time.perf_counter() - start
    if mesh.rank == 0:
        print(text(made), end="\n\n", flush=True)
    ranks = f"{mesh.size} rank{'s' * (mesh.size > 1)}"
    ht.print0(f"{len(made)} tokens on {ranks}: {len(made) / seconds:.1f} a second")
    with ht.no_grad():
        full = model(ht.asarray([prompt + made[:-1]]), last=len(made))[0]
    error = float(abs(logits - full).max() / abs(full).max())
    limit = max(1e-4, 16 * float(ht.finfo(full.dtype).eps))
    console.check("cached logits against a full pass, relative", error, limit)
