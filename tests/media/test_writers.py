import io

import av
import numpy as np
import pytest

from stagepipe import PayloadError
from stagepipe.media import writers
from stagepipe.media.writers import Mp4Writer, NpyWriter
from stagepipe.protocol.request import CodecOptions
from tests.support.clips import decode_mp4
from tests.support.stock import levels_apart

BARS = [(r, g, b) for level in (191, 255) for r in (0, level) for g in (0, level) for b in (0, level)]


def write_mp4(path, frames, fps=16, chunks=3):
    writer = Mp4Writer(path, frames.shape[2], frames.shape[1], fps, CodecOptions())
    for chunk in np.array_split(frames, min(chunks, len(frames))):
        writer.write(chunk)
    facts = writer.finish()
    assert (facts.num_frames, facts.nbytes) == (len(frames), path.stat().st_size)
    return path.read_bytes()


def test_colour_bars_come_back_within_three_levels(tmp_path):
    frames = np.broadcast_to(np.repeat(np.array(BARS, np.uint8), 32, axis=0), (9, 64, 32 * len(BARS), 3))
    decoded, _ = decode_mp4(write_mp4(tmp_path / "bars", frames))
    away_from_edges = [column for column in range(frames.shape[2]) if 8 <= column % 32 < 24]
    assert levels_apart(decoded[:, :, away_from_edges], frames[:, :, away_from_edges]) <= 3


@pytest.mark.parametrize(("count", "fps"), [(1, 16), (17, 16), (81, 24)])
def test_a_near_black_clip_keeps_its_levels_frames_and_rate(tmp_path, count, fps):
    frames = np.broadcast_to((np.arange(count, dtype=np.uint8) % 7).reshape(-1, 1, 1, 1), (count, 48, 64, 3))
    data = write_mp4(tmp_path / "dark", frames, fps)
    decoded, rate = decode_mp4(data)
    assert levels_apart(decoded, frames) <= 3
    assert rate == fps
    with av.open(io.BytesIO(data)) as container:
        assert container.duration / av.time_base == pytest.approx(count / fps, abs=0.002)


def test_the_file_is_h264_in_bt709_with_its_index_first(tmp_path):
    data = write_mp4(tmp_path / "clip", np.zeros((5, 32, 32, 3), np.uint8))
    with av.open(io.BytesIO(data)) as container:
        context = container.streams.video[0].codec_context
        assert (context.name, context.pix_fmt) == ("h264", "yuv420p")
        assert (context.colorspace, context.color_primaries, context.color_trc) == (1, 1, 1)
    assert data.index(b"moov") < data.index(b"mdat")


@pytest.mark.parametrize("shape", [(17, 64, 64, 3), (9, 32, 48, 3), (33, 112, 208, 3)])
def test_the_bytes_do_not_depend_on_chunking_or_on_what_ran_before(tmp_path, shape):
    random = np.random.default_rng(0)
    still = random.integers(0, 255, shape[1:], np.uint8)
    frames = np.stack([np.roll(still, shift, axis=1) for shift in range(shape[0])])
    files = set()
    for chunks in range(1, 13):
        write_mp4(tmp_path / "other", random.integers(0, 255, (5, 16 * chunks, 64, 3), np.uint8))
        files.add(write_mp4(tmp_path / "clip", frames, chunks=chunks))
    assert len(files) == 1


def test_npy_is_lossless_and_refuses_a_change_of_size(tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (120, 4, 6, 3), np.uint8)
    writer = NpyWriter(tmp_path / "clip", 6, 4, 16)
    for chunk in np.array_split(frames, 7):
        writer.write(chunk)
    with pytest.raises(PayloadError, match="4x4 follows one of 6x4"):
        writer.write(frames[:, :, :4])
    writer.finish()
    np.testing.assert_equal(np.load(tmp_path / "clip"), frames)


def test_colours_converted_on_threads_give_the_same_file(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(0, 256, (2, 480, 832, 3), np.uint8)
    on_threads = write_mp4(tmp_path / "threads", frames)
    monkeypatch.setattr(writers, "_PIXELS_WORTH_THREADS", 2**30)
    assert write_mp4(tmp_path / "one", frames) == on_threads
