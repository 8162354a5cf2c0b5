"""Which frames a video shows, when it shows them, and how to reach one without decoding the rest.

A file holds packets, in the order that a decoder needs them, each stamped with when its frame is shown. The
truth is what a decode from the start yields. The stamps are a short cut to that, so they are checked as we go.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plaintrain.caching import stamp
from plaintrain.messages import UserError

Opener = Callable[[Path], AbstractContextManager[tuple[Any, Any]]]  # yields PyAV's container and stream
Numbered = Iterator[tuple[int, Any]]  # PyAV's frames, each after its place in the timeline
OPENING = 16  # frames that are decoded to test doubtful stamps: no codec reorders more
STREAMS = {"mpegts", "mpeg"}  # formats whose files can be joined end to end
LONGEST_PAUSE = 10  # seconds. In those, a longer one is a new recording's clock.


class Packet(NamedTuple):
    pts: Any  # when it is shown, in the stream's own unit. None if the file does not say.
    dts: Any  # and when it is decoded
    duration: int
    is_key: bool  # decoding can start here
    is_hidden: bool  # decoded only for the sake of others, as before the cut of an edit list
    is_partial: bool

    @classmethod
    def of(cls, packet: Any, codec: str) -> Packet:
        is_hidden = packet.is_discard
        if codec == "vp8" and not bytes(packet)[0] & 0x10:  # its `show_frame` bit, which no container repeats
            is_hidden = True
        return cls(packet.pts, packet.dts, packet.duration or 0, packet.is_keyframe, is_hidden, packet.is_corrupt)


class Timeline(NamedTuple):
    times: np.ndarray  # when each frame appears, in seconds after the first
    seconds: float  # when the last one ends
    stamps: Sequence[int] = ()  # each frame's pts, if those can be trusted
    keys: Sequence[int] = ()  # and the key frames'

    @classmethod
    def of(cls, starts: np.ndarray, last_duration: float) -> Timeline:
        """Both in seconds. Files often leave out how long a frame lasts, so the last gets at least the usual."""
        times = starts - starts[0]
        usual = np.median(np.diff(times)) if len(times) > 1 else 0
        return cls(times, float(times[-1] + max(last_duration, usual)))

    def rate(self, *stated: Any) -> float:
        """The mean frames a second. A stated rate that fits is better, as stamps are rounded."""
        length = len(self.times)
        for rate in filter(None, stated):
            if length == 1 or abs(rate * self.seconds - length) < 0.5:
                return float(rate)
        return length / self.seconds

    def on_screen(self, tick: int, rate: float) -> int:
        """The frame that is shown at `tick / rate` seconds. At a steady rate, that is frame `tick`."""
        time = tick / rate
        jitter = min(0.5 / rate, 0.05)  # a camera's clock wavers
        if tick < len(self.times) and abs(self.times[tick] - time) < jitter:
            return tick
        rounding = min(jitter, 0.001)  # many formats count in milliseconds
        return bisect.bisect_right(self.times, time + rounding) - 1


class Video(ExitStack):
    """An open file. Use it in a `with`."""

    def __init__(self, path: Path, opener: Opener) -> None:
        super().__init__()
        self.path = path
        self.opener = opener
        self.container, self.stream = self.enter_context(opener(path))
        self.is_at_start = True
        self.formats = set(self.container.format.name.split(","))

    @property
    def unit(self) -> float:
        """Of the stamps, in seconds."""
        return float(self.stream.time_base)

    def demux(self, near: int | None = None) -> Iterator[Any]:
        """PyAV's packets from the start, or from `near` a stamp."""
        if near is not None:
            self.container.seek(near, stream=self.stream)
        elif not self.is_at_start:  # opening it again is the one way back that works in every format
            self.close()
            self.container, self.stream = self.enter_context(self.opener(self.path))
        self.is_at_start = False
        return self.container.demux(self.stream)

    # What the file says.

    def header_is_enough(self) -> bool:
        """Whether this is a whole, unedited MP4 of steady rate, whose frames need not be counted."""
        stream = self.stream
        index = stream.index_entries
        if "mp4" not in self.formats or not 2 <= stream.frames == len(index):
            return False
        if not stream.average_rate or not math.isclose(stream.average_rate, stream.guessed_rate or 0, rel_tol=0.01):
            return False
        is_whole = index[-1].pos + index[-1].size <= self.container.size
        if not is_whole or any(entry.is_discard for entry in index):
            return False
        first, second = itertools.islice(self.demux(), 2)
        return first.is_keyframe and first.pts < second.pts

    @functools.cached_property
    def packets(self) -> list[Packet]:
        codec = self.stream.codec_context.name
        found = [Packet.of(packet, codec) for packet in self.demux() if packet.size]
        if all(packet.is_hidden for packet in found):
            raise UserError(f"{self.path} holds no frames")
        return found

    @functools.cached_property
    def shown_stamps(self) -> list:
        """In the file's order."""
        return [packet.pts for packet in self.packets if not packet.is_hidden]

    def is_cut_short(self) -> bool:
        """Only MP4 and AVI say how much should follow."""
        last = self.packets[-1]
        if "mp4" in self.formats:
            return last.is_partial or len(self.packets) < len(self.stream.index_entries)
        if "avi" in self.formats:  # which counts time in frames, and may end with a few empty ones
            return last.is_partial or last.dts + 2 < 0.9 * self.stream.frames
        return False

    def clock_jumps(self) -> bool:
        """Whether recordings were joined end to end, each with its own clock."""
        if not self.formats & STREAMS:
            return False
        steps = np.diff([pts for pts in self.shown_stamps if pts is not None]) * self.unit
        return bool((abs(steps) > LONGEST_PAUSE).any())

    def may_be_misstamped(self) -> bool:
        """Whether the codec reorders frames though the stamps only rise. Then they may be those of decoding."""
        stamps = self.shown_stamps
        return self.stream.codec_context.has_b_frames and None not in stamps and stamps == sorted(stamps)

    def is_ordinary(self) -> bool:
        """Whether the stamps can be believed without decoding anything."""
        stamps = self.shown_stamps
        if not self.formats & {"mp4", "matroska"} or None in stamps or self.may_be_misstamped():
            return False
        first = self.packets[0]
        return first.is_key and not first.is_hidden and first.pts == min(stamps)

    # What a decoder makes of it.

    @functools.cached_property
    def timeline(self) -> Timeline:
        keys = [packet.pts for packet in self.packets if packet.is_key and packet.pts is not None]
        stamps = self.trusted_stamps() if keys and is_rising(keys) else []
        if not stamps:
            return decoded_timeline(self.path, self.opener, stamp(self.path))
        last = next(packet for packet in reversed(self.packets) if packet.pts == stamps[-1])
        timeline = Timeline.of(np.array(stamps) * self.unit, last.duration * self.unit)
        return timeline._replace(stamps=stamps, keys=keys)

    def trusted_stamps(self) -> list[int]:
        """In order, from the first frame that can be decoded. Empty if a decoder does not follow them."""
        stamps = sorted(pts for pts in self.shown_stamps if pts is not None)
        if not is_rising(stamps):
            return []
        if self.is_ordinary():
            return stamps
        are_made_up = self.formats & {"avi", "asf"} and self.may_be_misstamped()  # these store no pts
        if are_made_up or None in self.shown_stamps[OPENING:] or self.clock_jumps():
            return []
        opening = [frame.pts for frame in itertools.islice(self.from_start(), OPENING)]
        if not opening or opening[0] not in stamps:
            return []
        stamps = stamps[stamps.index(opening[0]) :]
        return stamps if stamps[:OPENING] == opening else []

    def from_start(self) -> Iterator[Any]:
        """Every frame. Those before the first key frame are only changes to a picture that is not there."""
        if not any(packet.is_key for packet in self.packets):
            return decode(self.demux())
        return decode(itertools.dropwhile(lambda packet: not packet.is_keyframe, self.demux()))

    def from_key(self, key: int) -> Iterator[Any]:
        """The frames from the key frame with this stamp. Some formats' seeks land late, or fail."""
        import av

        a_second_earlier = key - round(1 / self.unit)
        for near in key, a_second_earlier, None:
            with suppress(av.FFmpegError):
                packets = self.demux(near)
                later_keys = (x for x in packets if x.is_keyframe and x.pts is not None and x.pts >= key)
                found = next(later_keys, None)
                if found is not None and found.pts == key:
                    return decode(itertools.chain([found], packets))
        return iter(())

    def numbered(self, key: int) -> Numbered:
        """From the key frame with this stamp, for as long as the frames follow the timeline."""
        stamps = self.timeline.stamps
        frames = self.from_key(key)
        if key != self.timeline.keys[0]:  # in an open group of pictures, the first few lean on the group before
            frames = itertools.dropwhile(lambda frame: frame.pts < key, frames)
        first = next(frames, None)
        if first is None:
            return
        numbers = range(bisect.bisect_left(stamps, first.pts), len(stamps))
        for number, frame in zip(numbers, itertools.chain([first], frames), strict=False):
            if frame.pts != stamps[number]:
                return
            yield number, frame

    def routes(self, target: int, current: Numbered, at: int) -> Iterator[Numbered]:
        """Ways to reach a frame, the quickest first. `current` is the one that has just given frame `at`."""
        stamps = self.timeline.stamps
        keys = self.timeline.keys
        if not stamps:
            yield current if 0 <= at < target else enumerate(self.from_start())
            return
        nearest = max(0, bisect.bisect_right(keys, stamps[target]) - 1)
        if 0 <= at < target and keys[nearest] <= stamps[at]:
            yield current
        # After some key frames, the picture takes a while to build up. Then an earlier one will do.
        for start in sorted({nearest, max(0, nearest - 1), 0}, reverse=True):
            yield self.numbered(keys[start])

    def frames(self, wanted: Iterable[int]) -> Iterator[Any]:
        """PyAV's frames of these numbers."""
        length = len(self.timeline.times)
        route: Numbered = iter(())
        at = -1
        frame = None
        for target in wanted:
            if target >= length:
                raise UserError(f"{self.path} ends after {length} frames; it was cut short")
            if target != at:
                route, frame = self.reach(target, self.routes(target, route, at))
                at = target
            yield frame

    def reach(self, target: int, routes: Iterable[Numbered]) -> tuple[Numbered, Any]:
        """The first route that passes through this very frame, and the frame. A neighbour never stands in."""
        for route in routes:
            for number, frame in route:
                if number == target:
                    return route, frame
                if number > target:
                    break
        raise UserError(f"{self.path} is damaged: some of its frames cannot be decoded")


def is_rising(values: Sequence[int]) -> bool:
    return all(a < b for a, b in itertools.pairwise(values))


def decode(packets: Iterable[Any]) -> Iterator[Any]:
    """A stream that is joined midway cannot be decoded until its settings are repeated. Later faults are real."""
    import av

    has_begun = False
    for packet in packets:
        try:
            frames = packet.decode()
        except av.FFmpegError:
            if has_begun:
                raise
            continue
        has_begun = has_begun or bool(frames)
        yield from frames


@functools.lru_cache(maxsize=256)
def decoded_timeline(path: Path, opener: Opener, _stamp: tuple) -> Timeline:
    """The slow way, for a file whose stamps are missing, repeated or out of order."""
    with Video(path, opener) as video:
        stamps = [frame.pts for frame in video.from_start()]
        if not stamps:
            raise UserError(f"{path} is damaged: none of its frames can be decoded")
        period = 1 / float(video.stream.guessed_rate or video.stream.average_rate)
        if None in stamps or len(set(stamps)) == 1:
            return Timeline.of(np.arange(len(stamps)) * period, period)
        steps = np.diff(stamps) * video.unit
        if video.formats & STREAMS:  # a player goes straight on to the next recording
            is_new_clock = (steps > LONGEST_PAUSE) | (steps < -OPENING * period)
            steps[is_new_clock] = period
        starts = np.cumsum([0, *steps])
        return Timeline.of(np.sort(starts), period)
