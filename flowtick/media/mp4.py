"""MP4 files that a browser plays: H.264, 4:2:0, and AAC, with the index first. They need the `video` extra."""

import io
import json
import tempfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from flowtick.errors import invalid
from flowtick.media.png import KEYWORD

# H.264's highest level holds this many 16×16 blocks in a frame, and x264 no longer side.
_MOST_PIXELS = 139264 * 256
_MAX_SIDE = 16384
_X264_OPTIONS = {
    # The constant quality at which the loss is hard to see.
    "crf": "17",
    # The same frames must give the same file. x264's AVX-512 code for its macroblock tree reads uninitialised memory,
    # and this takes its C code there. Each thread codes a slice of the frame, so their number is fixed too.
    "x264-params": "cpu-independent=1:threads=8",
}
# In the codes of ITU-T H.273.
_BT709 = 1
_LIMITED_RANGE = 1
_AUDIO_BITS_PER_SECOND = 192_000
_SIGNATURE = b"\0\0\0\x20ftyp"


class Sound(NamedTuple):
    waveform: np.ndarray  # [channels, samples], from -1 to 1
    sample_rate: int


def library(field: str = "output_type") -> Any:
    try:
        import av
    except ImportError:
        raise invalid(field, "H.264 needs PyAV; install flowtick's `video` extra, or `av` itself") from None
    return av


def check_size(height: int, width: int, field: str = "output_type", remedy: str = "ask for np or png") -> None:
    if max(height, width) > _MAX_SIDE or height * width > _MOST_PIXELS:
        raise invalid(field, f"{width}×{height} is too large for H.264; {remedy}")


def encode(frames: np.ndarray, fps: int, settings: dict[str, Any] | None = None, sound: Sound | None = None) -> bytes:
    """[F, H, W, 3] uint8 as a file, with `settings` as JSON in its comment. The sound starts with the first frame."""
    av = library()
    # To put the index first, FFmpeg opens the file again by its name.
    with tempfile.TemporaryDirectory(prefix="flowtick-") as folder:
        path = Path(folder, "clip.mp4")
        with av.open(str(path), "w", options={"movflags": "+faststart"}) as container:
            if settings is not None:
                container.metadata["comment"] = json.dumps(settings, sort_keys=True)
            stream = container.add_stream("libx264", rate=fps, options=dict(_X264_OPTIONS))
            stream.metadata["handler_name"] = KEYWORD
            stream.height, stream.width = frames.shape[1:3]
            stream.pix_fmt = "yuv420p"
            # Untagged, a player guesses the colours from the size.
            codec = stream.codec_context
            codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
            codec.color_range = _LIMITED_RANGE
            if sound:
                _add_sound(container, sound)
            for pixels in frames:
                frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
                frame = frame.reformat(format="yuv420p", dst_colorspace="itu709", dst_color_range="MPEG")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path.read_bytes()


def _add_sound(container: Any, sound: Sound) -> None:
    """The container notes the encoder's delay, which players then skip."""
    layout = "mono" if len(sound.waveform) == 1 else "stereo"
    stream = container.add_stream("aac", rate=sound.sample_rate, layout=layout)
    stream.bit_rate = _AUDIO_BITS_PER_SECOND
    frame = library().AudioFrame.from_ndarray(np.ascontiguousarray(sound.waveform.clip(-1, 1)), "fltp", layout)
    frame.sample_rate = sound.sample_rate
    frame.pts = 0
    container.mux(stream.encode(frame))
    container.mux(stream.encode())


def decode(file: bytes) -> np.ndarray:
    """[F, H, W, 3] uint8."""
    with library().open(io.BytesIO(file), format="mp4") as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def is_whole(file: BinaryIO) -> bool:
    """Whether a file that `encode` made ends with the last byte of its frames. Each box starts with its own size."""
    size = file.seek(0, io.SEEK_END)
    position = 0
    kind = b""
    while position < size:
        file.seek(position)
        head = file.read(8)
        kind = head[4:]
        position += max(int.from_bytes(head[:4]), 8)
    return position == size and kind == b"mdat"


def is_cut_short(file: bytes) -> bool:
    """Whether these bytes start as such a file does, and do not end as one."""
    return _SIGNATURE.startswith(file[: len(_SIGNATURE)]) and not is_whole(io.BytesIO(file))
