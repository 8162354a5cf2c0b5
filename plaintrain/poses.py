from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plaintrain.messages import UserError
from plaintrain.reading import read_lines


def numbers(value: Any, name: str) -> Tensor:
    try:
        found = torch.from_numpy(np.asarray(value, dtype=np.float64).copy())
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"{name} should be a regular array of numbers ({error})") from error
    if value is None or not found.isfinite().all():
        raise UserError(f"{name} is missing, or holds numbers that are not finite")
    return found


def relative_poses(world_to_camera: Any, scale: float = 1, name: str = "camera_extrinsics") -> Tensor:
    """World-to-camera matrices (n, 3 or 4, 4) -> poses (n, 4, 4), with distances multiplied by `scale`."""
    given = numbers(world_to_camera, name)
    if given.shape[1:] not in ((3, 4), (4, 4)) or not len(given):
        raise UserError(f"{name} should be a 4 x 4 matrix a frame, not of shape {list(given.shape)}")
    if not (given[:, :3, :3] @ given[:, :3, :3].mT - torch.eye(3)).abs().max() < 0.05:
        raise UserError(f"{name} holds a matrix whose first three columns are not a rotation")
    full = torch.eye(4).double().repeat(len(given), 1, 1)
    full[:, :3] = given[:, :3]
    poses = full[0] @ full.inverse()
    poses[:, :3, 3] *= scale
    return poses


def read_pose_file(path: Path) -> tuple[Tensor, Tensor]:
    """RealEstate10K's text format -> (fx, fy, cx, cy) and world-to-camera matrices (n, 3, 4)."""
    rows = []
    for index, (row, line) in enumerate(read_lines(path)):
        fields = re.findall(r'[^\s,;"]+', line)  # a spreadsheet adds quotes, and rows of bare commas
        is_header = index == 0 and not re.match(r'"?[-+.\d]', line)  # the video's address, or titles
        if not fields or is_header or line.startswith("#"):
            continue
        if len(fields) != 19:
            wanted = "expected 19 numbers (time, fx, fy, cx, cy, 0, 0, a 3 x 4 matrix)"
            raise UserError(f"{path}, row {row}: {wanted}, with decimal points; found {len(fields)}")
        rows.append(numbers(fields, f"{path}, row {row}"))
    if not rows:
        raise UserError(f"{path} holds no poses")
    return rows[0][1:5], torch.stack(rows)[:, 7:].view(-1, 3, 4)
