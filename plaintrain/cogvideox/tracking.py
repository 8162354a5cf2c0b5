"""Whether a video follows its camera path, from the pixels alone: tracked points must move as still ones would."""

import importlib.util
import itertools
import math

import numpy as np
from einops import rearrange
from torch import Tensor

from plaintrain.cogvideox.scene_files import as_levels
from plaintrain.messages import say

SCORES = ["sampson", "parallax", "tracked"]
LEAST_SIDE = 256  # smaller frames are enlarged, so that the tracker's window fits them


def score(pixels: Tensor, poses: Tensor, intrinsics: Tensor) -> dict[str, float] | None:
    """In pixels: the tracks' `sampson` distance, and the `parallax` that shows that the camera has moved at all.

    Both are over the share of frames that could be `tracked`.
    """
    if not importlib.util.find_spec("cv2"):
        return None
    fx, fy, cx, cy = intrinsics.tolist()
    K = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    tracks = track(rearrange(as_levels(pixels), "c f y x -> f y x c").numpy())
    path = poses.double().numpy()
    by_frame = [
        np.median(distances(first, now, np.linalg.inv(pose) @ path[0], K), axis=1)  # so moving things do not count
        for (first, now), pose in zip(tracks, path[1:], strict=False)
    ]
    sampson, parallax = np.mean(by_frame, axis=0) if by_frame else (math.nan, math.nan)
    return {"sampson": sampson, "parallax": parallax, "tracked": len(tracks) / max(1, len(path) - 1)}


def track(frames: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """By Lucas-Kanade. For each later frame, while any are left: corners of the first (N, 2), and their new places."""
    import cv2

    zoom = max(1, LEAST_SIDE / min(frames.shape[1:3]))
    greys = [cv2.resize(cv2.cvtColor(frame.copy(), cv2.COLOR_RGB2GRAY), None, fx=zoom, fy=zoom) for frame in frames]
    first = now = cv2.goodFeaturesToTrack(greys[0], 300, 0.01, min(greys[0].shape) / 40)
    tracks = []
    for before, after in itertools.pairwise(greys) if first is not None else []:
        there, found, _ = cv2.calcOpticalFlowPyrLK(before, after, now, None, winSize=(31, 31))
        back, *_ = cv2.calcOpticalFlowPyrLK(after, before, there, None, winSize=(31, 31))
        is_inside = ((there >= 0) & (there < after.shape[::-1])).all((1, 2))
        is_sure = (found[:, 0] == 1) & is_inside & (np.linalg.norm(back - now, axis=(1, 2)) < zoom)
        first, now = first[is_sure], there[is_sure]
        if len(now) < 4:
            break
        tracks.append(((first[:, 0] + 0.5) / zoom, (now[:, 0] + 0.5) / zoom))
    return tracks


def distances(first: np.ndarray, now: np.ndarray, motion: np.ndarray, K: np.ndarray) -> np.ndarray:
    """(2, N): how far each match is from what a still point could do, and how far it has gone along its epipolar line.

    `motion` takes the first camera's axes to this one's. A point at infinity moves by the rotation's homography, and
    a nearer one goes on from there along its line. The line's other half is for points behind the camera, so a match
    on that side is measured from where the half ends. Otherwise a pan to the left would pass for one to the right.
    """
    a, b = (np.column_stack([points, np.ones(len(points))]) for points in (first, now))
    homography = K @ motion[:3, :3] @ np.linalg.inv(K)
    far = a @ homography.T
    far = far[:, :2] / far[:, 2:]
    from_far = np.linalg.norm(now - far, axis=1) / math.sqrt(2)  # as Sampson's, it is shared between the two frames
    if np.linalg.norm(motion[:3, 3]) < 1e-4:  # the camera only turns
        return np.stack([from_far, np.zeros(len(now))])
    epipole = K @ motion[:3, 3]
    fundamental = np.cross(epipole, homography.T).T
    lines, lines_back = a @ fundamental.T, b @ fundamental
    sampson = abs((b * lines).sum(1)) / np.linalg.norm([*lines.T[:2], *lines_back.T[:2]], axis=0).clip(1e-12)
    nearer = epipole[:2] - epipole[2] * far
    along = ((now - far) * nearer).sum(1) / np.linalg.norm(nearer, axis=1).clip(1e-12)
    return np.stack([np.where(along > 0, sampson, from_far), along])


def report(scores: dict[str, dict | None]) -> dict[str, float]:
    """Print each video's, and return their means."""
    if None in scores.values():
        say("To score how the videos follow their cameras, pip install opencv-python-headless")
    known = {name: x for name, x in sorted(scores.items()) if x}
    for name, x in known.items():
        line = f"{x['sampson']:.2f} pixels from its path's epipolar lines, with a parallax of {x['parallax']:.2f}"
        say(f"{name}: {line}, in the {x['tracked']:.0%} of its frames that could be tracked")
    finite = {name: [x[name] for x in known.values() if math.isfinite(x[name])] for name in SCORES}
    return {name: float(np.mean(values)) for name, values in finite.items() if values}
