import av
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image


def smooth_frames(count, height=48, width=80, seed=0):
    coarse = torch.rand(1, 3, 3, 4, 5, generator=torch.Generator().manual_seed(seed))
    pixels = F.interpolate(coarse, (count, height, width), mode="trilinear")[0].permute(1, 2, 3, 0)
    return [Image.fromarray(frame) for frame in (255 * pixels).byte().numpy()]


def write_clip(path, frames, fps=24, configure=lambda stream: None):
    """Losslessly but for the colour conversion, and not with the code under test."""
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", rate=fps, options={"crf": "0"})
        stream.width, stream.height, stream.pix_fmt = *frames[0].size, "yuv444p"
        configure(stream)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_image(frame)))
        file.mux(stream.encode())
    return path


def read_clip(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
