"""Cameras as data sets store them: in a clip's row, or in RealEstate10K's text files."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plaintrain.messages import UserError
from plaintrain.reading import media_path, read_lines


def numbers(value: Any, name: str) -> Tensor:
    try:
        found = torch.from_numpy(np.asarray(value, dtype=np.float64).copy())
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"{name} should be a regular array of numbers ({error})") from error
    if value is None or not found.isfinite().all():
        raise UserError(f"{name} is missing, or holds numbers that are not finite")
    return found


def checked_matrices(value: Any, name: str) -> Tensor:
    """Rigid motions, given as (n, 3 or 4, 4) -> (n, 4, 4) in float64. `check_rigid` looks more closely."""
    given = numbers(value, name)
    if given.shape[1:] not in ((3, 4), (4, 4)) or not len(given):
        hint = "; it seems to be transposed" if given.shape[1:] == (4, 3) else ""
        raise UserError(f"{name} should be a 4 x 4 matrix a frame, not of shape {list(given.shape)}{hint}")
    if not distortion(given) < 0.05:
        raise UserError(f"{name} holds a matrix whose first three columns are not a rotation")
    matrices = torch.eye(4).double().repeat(len(given), 1, 1)
    matrices[:, :3] = given[:, :3]
    return matrices


def distortion(matrices: Tensor) -> float:
    """How far their axes are from unit length and right angles."""
    turns = matrices[:, :3, :3]
    return (turns @ turns.mT - torch.eye(3)).abs().max().item()


def check_rigid(value: Any, name: str) -> None:
    """A camera only turns and moves. A transposed turn is a turn too, so it is the last row that betrays it."""
    matrices = checked_matrices(value, name)
    last_rows = numbers(value, name)[:, 3:]  # empty, if they are 3 x 4
    problem = f"{name} holds a matrix"
    if ((last_rows - torch.tensor([0, 0, 0, 1])).abs() > 1e-4).any():
        raise UserError(f"{problem} whose last row is not 0 0 0 1; if the translation is there, transpose it")
    if (matrices.det() < 0).any():
        raise UserError(f"{problem} that mirrors; a change of convention flips two axes, or none")
    if distortion(matrices) > 0.01:  # rounding to three decimals or to 16 bits stays below this
        raise UserError(f"{problem} that scales or shears; its first three columns should be a rotation")


def camera_of(row: dict, root: Path) -> tuple[Tensor, Any]:
    """(fx, fy, cx, cy) as shares of the video's size, and the world-to-camera matrices."""
    if "pose_file" in row:
        path = media_path(root, row["pose_file"])
        name = str(path)
        lens, extrinsics = read_pose_file(path)
    elif "camera_extrinsics" in row:
        name = "camera_extrinsics"
        lens = numbers(row.get("camera_intrinsics"), "camera_intrinsics").flatten()
        extrinsics = row[name]
    else:
        raise UserError('it has no "camera_extrinsics" or "pose_file"; --training-type lora and sft need none')
    if len(lens) != 4 or lens[:2].min() <= 0 or lens[2:].max() > 2:
        raise UserError("camera_intrinsics should be fx, fy, cx, cy, divided by the video's width and height")
    check_rigid(extrinsics, name)
    return lens, extrinsics


def align_factor_of(row: dict) -> float:
    return numbers(row.get("align_factor"), "align_factor").mean().item()


def read_pose_file(path: Path) -> tuple[Tensor, Tensor]:
    """RealEstate10K's text format -> (fx, fy, cx, cy) and world-to-camera matrices (n, 3, 4)."""
    frames = []
    for index, (number, line) in enumerate(read_lines(path)):
        fields = re.findall(r'[^\s,;"]+', line)  # a spreadsheet adds quotes, and lines of bare commas
        is_header = index == 0 and not re.match(r'"?[-+.\d]', line)  # the video's address, or titles
        if not fields or is_header or line.startswith("#"):
            continue
        if len(fields) != 19:
            wanted = "expected 19 numbers (time, fx, fy, cx, cy, 0, 0, a 3 x 4 matrix)"
            raise UserError(f"{path}, row {number}: {wanted}, with decimal points; found {len(fields)}")
        frames.append(numbers(fields, f"{path}, row {number}"))
    if not frames:
        raise UserError(f"{path} holds no poses")
    return frames[0][1:5], torch.stack(frames)[:, 7:].view(-1, 3, 4)
