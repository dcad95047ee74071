import io

import av
import numpy as np


def decode_sound(data, output_format=None, channels=2):
    """float32, (channels, samples). `channels` matters only for raw PCM."""
    if output_format == "npy":
        return np.load(io.BytesIO(data))
    if output_format == "pcm":
        return np.frombuffer(data, "<i2").reshape(-1, channels).T / np.float32(2**15)
    with av.open(io.BytesIO(data)) as container:
        planar = av.AudioResampler("fltp")
        blocks = [block for frame in container.decode(audio=0) for block in planar.resample(frame)]
    return np.concatenate([block.to_ndarray() for block in blocks], axis=1)
