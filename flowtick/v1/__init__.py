"""The API's messages under one name. The other modules here are written by `make stubs`."""

from flowtick.v1.event_pb2 import Event, Image, Preview, Progress, Restart, Result
from flowtick.v1.gateway_pb2 import (
    AbortAllResponse,
    AbortTaggedRequest,
    CheckRequest,
    CheckResponse,
    DigestsRequest,
    LoraConfig,
    UnloadAdapterRequest,
    WeightsHeader,
    WeightsPart,
    WeightsVersion,
)
from flowtick.v1.request_pb2 import Request
from flowtick.v1.stages_pb2 import (
    Conditioning,
    DescribeRequest,
    Description,
    Job,
    ResumePart,
    SharedPart,
    StageDigestsRequest,
    StageState,
    SyncResponse,
    UploadResponse,
    WeightsKey,
)
from flowtick.v1.status_pb2 import (
    AdapterStatus,
    Audio,
    Capabilities,
    Digests,
    Frames,
    Guidance,
    InputImages,
    Numerics,
    StageStatus,
    Status,
)
from flowtick.v1.tensor_pb2 import KVBranch, KVCache, KVMetadata, Tensor, TensorChunk, TensorSpec
