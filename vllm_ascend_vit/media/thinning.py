"""An MP4 file's H.264 or H.265 stream, less the pictures that no wanted one depends on. Nothing is decoded here."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from io import BytesIO
from typing import NamedTuple

import av

from vllm_ascend_vit.media.containers import open_mp4

_MOST_PICTURES = 2**18


class Irregular(ValueError):
    """The file is not one that can be thinned safely."""


class _Unit(NamedTuple):
    """A NAL unit's header."""

    kind: int
    is_referred_to: bool
    """By pictures of its own layer. Those of a higher one may refer to any."""
    layer: int = 0


class _Syntax(NamedTuple):
    length_field: int
    """Where the stream's header says how many bytes give a unit's length."""
    unit: Callable[[int, int], _Unit]
    slices: Collection[int]
    fresh_slices: Collection[int]
    """They refer to nothing before them, and nor does any that follows."""
    parameter_sets: set[int]
    asides: set[int]


def _h264_unit(first: int, _: int) -> _Unit:
    return _Unit(first & 31, first >> 5 > 0)


def _h265_unit(first: int, second: int) -> _Unit:
    if first & 1 or second >> 3:
        raise Irregular("it has several views")
    return _Unit(first >> 1, first >> 1 > 15 or first & 2 > 0, second & 7)


_SYNTAXES = {
    "h264": _Syntax(4, _h264_unit, {1}, {5}, {7, 8}, {6, 9, 12}),
    "hevc": _Syntax(21, _h265_unit, {*range(10), 21}, {19, 20}, {32, 33, 34}, {35, 38, 39, 40}),
}


class _Picture(NamedTuple):
    packet: av.Packet
    shown_at: int
    starts_afresh: bool
    is_referred_to: bool
    layer: int


class Stream:
    """Only a whole one, every picture of which is shown."""

    def __init__(self, data: bytes) -> None:
        if data[4:8] != b"ftyp":
            raise Irregular("it is not an MP4 or MOV file")
        self._file = open_mp4(data)
        if len(self._file.streams.video) != 1:
            raise Irregular("it has not exactly one video stream")
        self._stream = self._file.streams.video[0]
        self.frames = self._stream.frames
        if not 1 < self.frames <= _MOST_PICTURES:
            raise Irregular("its length is unusual")
        self._pictures = list(self._demux(len(data)))
        self._times = sorted(picture.shown_at for picture in self._pictures)
        if len(self._times) != self.frames or not self._pictures[0].starts_afresh:
            raise Irregular("it is not whole")

    def _demux(self, most_bytes: int) -> Iterator[_Picture]:
        codec = self._stream.codec_context
        syntax, header = (_SYNTAXES.get(codec.name), codec.extradata) if codec else (None, None)
        if not syntax or not header or len(header) <= syntax.length_field or header[0] != 1:
            raise Irregular("it is not H.264 or H.265")
        for packet in self._file.demux(self._stream):
            if not packet.size:
                continue
            most_bytes -= packet.size
            if packet.pts is None or packet.is_discard or packet.is_corrupt or most_bytes < 0:
                raise Irregular("a picture is hidden or damaged")
            units = list(_units(memoryview(packet), syntax, length_bytes=(header[syntax.length_field] & 3) + 1))
            slices = [unit for unit in units if unit.kind not in syntax.asides | syntax.parameter_sets]
            kinds = {unit.kind for unit in units} - syntax.asides
            fresh = any(kinds - syntax.parameter_sets == {kind} for kind in syntax.fresh_slices)
            if not fresh and not any(kinds == {kind} for kind in syntax.slices):
                raise Irregular("a picture has unusual parts")
            yield _Picture(packet, packet.pts, fresh, slices[0].is_referred_to, slices[0].layer)

    def is_steady_at(self, fps: float) -> bool:
        """Whether a picture's time tells its index."""
        frames_a_tick = float(self._stream.time_base or 0) * fps
        return all(abs(time * frames_a_tick - index) < 0.5 for index, time in enumerate(self._times))

    def first_picture(self) -> bytes:
        return self._mux(self._pictures[:1])

    def thinned(self, wanted: Collection[int]) -> tuple[bytes, list[int]]:
        """A file, and the index in the original of each of its pictures."""
        times, top_layer = {self._times[index] for index in wanted}, max(one.layer for one in self._pictures)
        kept, leads_to_one = [], False
        for picture in reversed(self._pictures):
            is_wanted = picture.shown_at in times
            is_needed = leads_to_one and (picture.is_referred_to or picture.layer < top_layer)
            if is_wanted or is_needed or picture.starts_afresh:
                kept.append(picture)
            leads_to_one = (leads_to_one or is_wanted) and not picture.starts_afresh
        return self._mux(kept[::-1]), sorted(bisect_left(self._times, picture.shown_at) for picture in kept)

    def _mux(self, pictures: list[_Picture]) -> bytes:
        buffer = BytesIO()
        with av.open(buffer, "w", "mp4", options={"use_editlist": "0"}) as file:
            stream = file.add_stream_from_template(self._stream)
            for picture in pictures:
                packet = av.Packet(bytes(picture.packet))  # muxing would change the original's times
                packet.pts, packet.dts, packet.time_base = picture.shown_at, picture.packet.dts, self._stream.time_base
                packet.stream, packet.is_keyframe = stream, picture.starts_afresh
                file.mux(packet)
        return buffer.getvalue()


def _units(packet: memoryview, syntax: _Syntax, length_bytes: int) -> Iterator[_Unit]:
    while packet:
        length = int.from_bytes(packet[:length_bytes], "big")
        if not 2 <= length <= len(packet) - length_bytes:
            raise Irregular("a picture is damaged")
        yield syntax.unit(*packet[length_bytes : length_bytes + 2])
        packet = packet[length_bytes + length :]
