"""An MP4 file's H.264 stream without the pictures that no wanted one depends on. Nothing is decoded here."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from io import BytesIO
from typing import NamedTuple

import av

from vllm_ascend_vit.media.containers import open_mp4

# Kinds of NAL unit. A slice that starts afresh refers to nothing before it, and nor does any that follows.
_SLICE, _FRESH_SLICE = 1, 5
_ASIDES = {6, 9, 12}  # messages, delimiters and filler
_PARAMETER_SETS = {7, 8}


class Irregular(ValueError):
    """The file is not one that can be thinned safely."""


class _Picture(NamedTuple):
    packet: av.Packet
    shown_at: int
    starts_afresh: bool
    is_referred_to: bool


class H264:
    """Only a whole stream, every picture of which is shown, at a steady `fps` from time zero."""

    def __init__(self, data: bytes, frames: int, fps: float) -> None:
        self._file = open_mp4(data)
        if len(self._file.streams.video) != 1:
            raise Irregular("it has not exactly one video stream")
        self._stream = self._file.streams.video[0]
        self._pictures = list(self._demux(len(data)))
        self._times = sorted(picture.shown_at for picture in self._pictures)
        if len(self._times) != frames or not frames or not self._pictures[0].starts_afresh:
            raise Irregular("it is not whole")
        ticks = float(self._stream.time_base or 0) * fps
        if any(abs(time * ticks - index) >= 0.5 for index, time in enumerate(self._times)):
            raise Irregular("its pace is not steady")

    def _demux(self, most_bytes: int) -> Iterator[_Picture]:
        codec = self._stream.codec_context
        header = codec and codec.name == "h264" and codec.extradata
        if not header or len(header) < 5 or header[0] != 1:
            raise Irregular("it is not H.264")
        for packet in self._file.demux(self._stream):
            if not packet.size:
                continue
            most_bytes -= packet.size
            if packet.pts is None or packet.is_discard or packet.is_corrupt or most_bytes < 0:
                raise Irregular("a picture is hidden or damaged")
            units = list(_unit_headers(memoryview(packet), length_bytes=(header[4] & 3) + 1))
            kinds = {unit & 31 for unit in units} - _ASIDES
            if kinds != {_SLICE} and kinds - _PARAMETER_SETS != {_FRESH_SLICE}:
                raise Irregular("a picture has unusual parts")
            yield _Picture(packet, packet.pts, _FRESH_SLICE in kinds, any(unit >> 5 for unit in units))

    def first_picture(self) -> bytes:
        return self._mux(self._pictures[:1])

    def thinned(self, wanted: Collection[int]) -> tuple[bytes, list[int]]:
        """A file, and the index in the original of each of its pictures."""
        times = {self._times[index] for index in wanted}
        kept, leads_to_one = [], False
        for picture in reversed(self._pictures):
            is_wanted = picture.shown_at in times
            if is_wanted or picture.starts_afresh or (leads_to_one and picture.is_referred_to):
                kept.append(picture)
            leads_to_one = (leads_to_one or is_wanted) and not picture.starts_afresh
        return self._mux(kept[::-1]), sorted(bisect_left(self._times, picture.shown_at) for picture in kept)

    def _mux(self, pictures: list[_Picture]) -> bytes:
        buffer = BytesIO()
        with av.open(buffer, "w", "mp4", options={"use_editlist": "0"}) as file:
            stream = file.add_stream_from_template(self._stream)
            for picture in pictures:
                packet = av.Packet(memoryview(picture.packet))  # muxing would change the original's times
                packet.pts, packet.dts, packet.time_base = picture.shown_at, picture.packet.dts, self._stream.time_base
                packet.stream, packet.is_keyframe = stream, picture.starts_afresh
                file.mux(packet)
        return buffer.getvalue()


def _unit_headers(packet: memoryview, length_bytes: int) -> Iterator[int]:
    """The first byte of each NAL unit: whether anything refers to it, and its kind."""
    while packet:
        length = int.from_bytes(packet[:length_bytes], "big")
        if not 0 < length <= len(packet) - length_bytes:
            raise Irregular("a picture is damaged")
        yield packet[length_bytes]
        packet = packet[length_bytes + length :]
