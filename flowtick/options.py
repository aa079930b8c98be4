"""Every flag of the services, declared once. `flowtick serve` and `flowtick.serve` take them and pass them on."""

import argparse
import dataclasses
import math
import os
import re
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from flowtick.errors import invalid, quote

MIB = 2**20
GIB = 2**30
DEFAULT_ADDRESS = "127.0.0.1:50051"
TOKEN_VARIABLE = "FLOWTICK_TOKEN"
# The token that a gateway shows its stages, where that is not its own.
STAGE_TOKEN_VARIABLE = "FLOWTICK_STAGE_TOKEN"
GENERATE_TOKEN_VARIABLE = "FLOWTICK_GENERATE_TOKEN"
# In --state-dir: what each --adapter was when it was last loaded.
START_ADAPTERS_FILE = "start_adapters.json"


def flag(default: Any, text: str, *, choices: tuple[str, ...] | None = None, least: float = 1, form: str = "") -> Any:
    """A field that is also a flag. `least` is a number's lowest value, and `form` shows a repeated flag's value."""
    metadata = {"help": text, "choices": choices, "least": least, "form": form}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kind = _kind(field)
            rules = field.metadata
            if (value is None and field.default is None) or _repeats(field):
                continue
            if isinstance(value, os.PathLike) and kind is str:
                object.__setattr__(self, field.name, os.fspath(value))
            elif type(value) is not kind and not (kind is float and type(value) is int):
                raise invalid(field.name, f"must be of type {kind.__name__}, not {quote(value)}")
            elif rules["choices"] and value not in rules["choices"]:
                raise invalid(field.name, f"must be one of {', '.join(rules['choices'])}, not {quote(value)}")
            elif kind in (int, float) and not rules["least"] <= typing.cast(float, value) < math.inf:
                raise invalid(field.name, f"must be at least {rules['least']}, not {value}")

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser, title: str, only: tuple[str, ...] = ()) -> None:
        """Flags that are not given stay out of the parsed namespace."""
        group = parser.add_argument_group(title)
        for field in dataclasses.fields(cls):
            if only and field.name not in only:
                continue
            how: dict[str, Any] = {"action": argparse.BooleanOptionalAction if field.default else "store_true"}
            if (kind := _kind(field)) is not bool:
                choices = field.metadata["choices"]
                how = {"type": kind, "choices": choices, "metavar": None if choices else kind.__name__.upper()}
            if _repeats(field):
                how = {"action": "append", "metavar": field.metadata["form"]}
            text = field.metadata["help"] + (f" (default: {field.default})" if field.default else "")
            group.add_argument(_dashed(field.name), default=argparse.SUPPRESS, help=text, **how)

    @classmethod
    def pick(cls, values: dict[str, Any]) -> Self:
        """Options from those of `values` that belong to this class."""
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values})

    def argv(self) -> list[str]:
        """The flags that differ from their defaults, but for tokens: a command line is public."""
        fields = [field for field in dataclasses.fields(self) if field.name not in ("token", "generate_token")]
        given = [(field.name, value) for field in fields if (value := getattr(self, field.name)) != field.default]
        return [_as_flag(name, value) for name, value in given]


def _as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return _dashed(name if value else f"no_{name}")
    return f"{_dashed(name)}={value}"


def _kind(field: dataclasses.Field[Any]) -> type:
    return typing.cast(type, (typing.get_args(field.type) or (field.type,))[0])


def _repeats(field: dataclasses.Field[Any]) -> bool:
    """Whether the flag may be given several times. Its class checks the values."""
    return field.default == ()


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class ServerOptions(Options):
    host: str = flag("127.0.0.1", "the address to bind; beyond loopback it needs a token")
    published: str | None = flag(
        None, "in a container: the HOST:PORT that its port is published at, or none; loopback and none need no token"
    )
    port: int = flag(50051, "the port to bind; 0 picks a free one", least=0)
    token: str | None = flag(
        None, f"the token that every call but health must carry; {TOKEN_VARIABLE} hides it from ps"
    )
    tls_cert: str | None = flag(None, "serve TLS with this PEM certificate chain")
    tls_key: str | None = flag(None, "the certificate's PEM private key")
    drain_timeout: float = flag(300.0, "seconds that requests in flight get to finish after SIGTERM", least=0)
    log_level: str = flag("info", "the least that is logged", choices=("debug", "info", "warning", "error"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.port > 65535:
            raise invalid("port", f"must be at most 65535, not {self.port}")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise invalid("tls_cert", "give --tls-cert and --tls-key together")
        object.__setattr__(self, "token", resolve_token(self.token))


def resolve_token(token: str | None, field: str = "token", variable: str = TOKEN_VARIABLE) -> str | None:
    """The given token, or else the environment's."""
    if token is None:
        token = os.environ.get(variable) or None
    if token is not None and not (isinstance(token, str) and token and all("!" <= c <= "~" for c in token)):
        raise invalid(field, "must be one or more printable ASCII characters, without spaces")
    return token


@dataclass(frozen=True)
class ModelOptions(Options):
    model: str = flag("demo", "demo, a checkpoint's folder, or a Hugging Face name")
    pipeline: str | None = flag(None, "your own pipeline: module:Class, or the name of an entry point")
    device: str | None = flag(None, "cpu, cuda or cuda:N (default: CUDA when present, a GPU for each denoiser)")
    dtype: str | None = flag(
        None,
        "(default: float32 on a CPU, bfloat16 on a GPU)",
        choices=("float32", "bfloat16", "float16", "fp32", "bf16", "fp16"),
    )
    threads: int | None = flag(None, "CPU threads for each stage (default: the cores, shared among the denoisers)")
    deterministic: bool = flag(False, "keep generated text independent of the batch on a GPU or in 16 bits too")
    tick_timeout: float = flag(900.0, "seconds in one model call after which a stage counts as hung, and exits")
    revision: str | None = flag(None, "a Hugging Face name's branch, tag or commit (default: main)")
    variant: str | None = flag(None, "read such files as *.fp16.safetensors (default: the plain ones, or the only)")
    offload: bool = flag(
        False, "keep the blocks of the transformers and the text encoder in host memory: for a small GPU"
    )


@dataclass(frozen=True)
class EncoderOptions(Options):
    cache_bytes: int = flag(GIB, "the size of the cache of embeddings; 0 turns it off", least=0)
    encoder_memory_budget: int | None = flag(None, "bytes for decoded input images (default: from free memory)")


@dataclass(frozen=True)
class DenoiserOptions(Options):
    token_budget: int | None = flag(None, "tokens in one tick (default: 4096 on a CPU, from free memory on a GPU)")
    memory_budget: int | None = flag(
        None, "bytes for live requests' state, KV caches and VAE caches (default: from free memory)"
    )
    vae_tile_above: int | None = flag(None, "decode images of more pixels than this in tiles, which changes them")
    offload_modulation: bool = flag(False, "keep the modulation weights, a third of Qwen-Image, in host memory")
    patch: str | None = flag(None, "module:function, which changes each transformer as the trainer's copy was changed")
    quantization: str | None = flag(
        None, "run the blocks' matmuls in int8: faster, in half the memory, and with other results", choices=("int8",)
    )
    exact: bool = flag(True, "keep results independent of the batch, so that a trainer's ratio is exactly 1")
    eager: bool = flag(False, "use plain PyTorch in place of compiled kernels")
    attention: str | None = flag(
        None,
        "a GPU's attention kernel (default: the fastest that it has)",
        choices=("cudnn", "flash3", "flash2", "sdpa"),
    )
    sequence_parallel: int = flag(1, "split each sequence among this many GPUs, which must divide the model's heads")
    cfg_parallel: bool = flag(False, "give each denoiser twice as many GPUs, to run the two CFG branches side by side")
    shard_weights: bool = flag(False, "have each of a denoiser's GPUs hold only a share of the transformer")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard_weights and self.devices == 1:
            raise invalid("shard_weights", "needs several GPUs; give --sequence-parallel or --cfg-parallel too")

    @property
    def devices(self) -> int:
        """Of each denoiser."""
        return self.sequence_parallel * (2 if self.cfg_parallel else 1)

    def check_placing(self, model: ModelOptions) -> None:
        ways = {"offload": model.offload, "offload_modulation": self.offload_modulation}
        given = [name for name, chosen in (ways | {"shard_weights": self.shard_weights}).items() if chosen]
        if len(given) > 1:
            raise invalid(given[0], f"and {_dashed(given[1])} each say where the weights are kept; give one of them")


@dataclass(frozen=True)
class Limits(Options):
    max_pixels: int = flag(4096 * 4096, "height × width")
    max_clip_pixels: int = flag(256 * MIB, "height × width × frames or layers, of one output")
    max_steps: int = flag(2000, "steps in a schedule")
    max_outputs: int = flag(256, "outputs of one request")
    max_prompt_bytes: int = flag(MIB, "a prompt in UTF-8; a token ID counts as 4")
    max_text_tokens: int = flag(16384, "max_tokens")
    max_image_pixels: int = flag(64 * MIB, "pixels in a request's input images, and in its mask")
    max_request_bytes: int = flag(512 * MIB, "one request, with its tensors and images", least=MIB)
    max_upload_bytes: int = flag(128 * GIB, "one adapter or weight update")
    max_result_bytes: int = flag(16 * GIB, "one result's tensors")
    max_queue: int = flag(1024, "requests in flight")
    max_queue_bytes: int = flag(8 * GIB, "requests in flight, with their embeddings and unread results", least=MIB)
    max_adapter_bytes: int = flag(32 * GIB, "all the loaded adapters, as they were sent")


@dataclass(frozen=True)
class GatewayOptions(Options):
    state_dir: str | None = flag(None, "keep adapters and weight updates here across restarts (default: not kept)")
    keep_versions: int = flag(1, "replaced versions of each adapter that `adapter_version` can still name", least=0)
    replica_wait: float = flag(120.0, "seconds that a request waits for a missing stage to return", least=0)
    stall_timeout: float = flag(
        120.0, "seconds that a caller may be paused, or leave a reply unread or an upload unsent", least=0.1
    )
    metrics_port: int | None = flag(
        None, "serve the whole stack's Prometheus metrics on this port; 0 picks one", least=0
    )
    log_prompts: bool = flag(False, "write prompts to the log")
    generate_token: str | None = flag(
        None, f"a second token, which cannot change weights, sleep or abort; or set {GENERATE_TOKEN_VARIABLE}"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metrics_port is not None and self.metrics_port > 65535:
            raise invalid("metrics_port", f"must be at most 65535, not {self.metrics_port}")
        token = resolve_token(self.generate_token, "generate_token", GENERATE_TOKEN_VARIABLE)
        object.__setattr__(self, "generate_token", token)

    def check_tokens(self, server: ServerOptions) -> None:
        if self.generate_token and server.token in (None, self.generate_token):
            raise invalid(
                "generate_token", "limits no one unless FLOWTICK_TOKEN or --token is something else; give both"
            )


@dataclass(frozen=True)
class StackOptions(Options):
    denoisers: int = flag(1, "how many denoisers to run")
    preparers: int = flag(0, "replicas that only prefill and think, and hand the denoisers a KV cache", least=0)
    thinker: str | None = flag(None, "a causal language model that rewrites prompts for think=True, and answers text")
    encoder_device: str | None = flag(None, "where the encoder and the thinker run (default: as --device)")
    ray: str | None = flag(None, "have the Ray cluster at this address, or auto, place the stages and restart them")
    freeze_timeout: float = flag(60.0, "seconds for which a service may be frozen before it is killed and restarted")
    send_updates: bool = flag(False, "send weights to the denoisers, in place of having them read the gateway's file")


@dataclass(frozen=True)
class AdapterOptions(Options):
    adapter: Sequence[str] | Mapping[str, Any] = flag(
        (), "load a LoRA from a file, a folder or a hub name before serving; may be repeated", form="NAME=PATH"
    )

    def sources(self) -> dict[str, Any]:
        """By name. From Python they may also be one NAME=PATH, or a dict."""
        if isinstance(self.adapter, Mapping):
            return dict(self.adapter)
        sources: dict[str, str] = {}
        for entry in self.adapter if isinstance(self.adapter, list | tuple) else [self.adapter]:
            name, _, source = entry.partition("=") if isinstance(entry, str) else ("", "", "")
            if not (name and source):
                raise invalid("adapter", f"must be NAME=PATH, such as style=out/lora, not {quote(entry)}")
            if name in sources:
                raise invalid("adapter", f"{quote(name)} is given twice; give each adapter its own name")
            sources[name] = source
        return sources


@dataclass(frozen=True)
class DefaultOptions(Options):
    default: Sequence[str] | Mapping[str, Any] = flag(
        (), "replace a parameter's default, such as num_inference_steps=8; may be repeated", form="NAME=VALUE"
    )


@dataclass(frozen=True)
class HttpOptions(Options):
    http_port: int | None = flag(None, "serve OpenAI's image routes and the playground here; 0 picks a port", least=0)
    http_hosts: str | None = flag(
        None, "without a token, the DNS names that HTTP answers to beside localhost, separated by commas"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.http_port is not None and self.http_port > 65535:
            raise invalid("http_port", f"must be at most 65535, not {self.http_port}")
        for name in self.names():
            if not re.fullmatch(r"[\w.-]+", name):
                raise invalid("http_hosts", f"takes names alone, such as images.example.org, not {quote(name)}")

    def names(self) -> list[str]:
        return [name.strip() for name in self.http_hosts.split(",")] if self.http_hosts else []


# What `flowtick serve` takes, under the headings of its help.
SERVE: dict[str, type[Options]] = {
    "model": ModelOptions,
    "stack": StackOptions,
    "adapters": AdapterOptions,
    "defaults": DefaultOptions,
    "server": ServerOptions,
    "http": HttpOptions,
    "gateway": GatewayOptions,
    "encoder": EncoderOptions,
    "denoiser": DenoiserOptions,
    "limits": Limits,
}
