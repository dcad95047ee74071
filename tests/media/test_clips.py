"""Probing, decoding and joining uploaded clips."""

import io
from fractions import Fraction

import numpy as np
import pytest

from stagepipe.errors import RequestError
from stagepipe.media import clip_probe, clips
from stagepipe.media.clips import ClipReader
from stagepipe.media.extension import ClipJoiner
from stagepipe.media.sound import AudioBuffer
from stagepipe.protocol.inputs import MediaFacts
from stagepipe.protocol.request import Limits, ResolvedRequest
from tests.support.clips import decode_picture
from tests.support.editing import encode_clip, ramp


def probe(data):
    return clip_probe.probe_clip(data, Limits(), "video", wants_last_frame=True)


def test_a_clip_on_its_side_is_turned_upright():
    frames = ramp(3)
    frames[:, :, 24:] = 255
    probed = probe(encode_clip(frames, rotation=90, tone_hz=440))
    assert probed.facts == MediaFacts(32, 48, 3, 12, has_sound=True)
    np.testing.assert_allclose(decode_picture(probed.last_frame), np.rot90(frames[-1]), atol=6)


@pytest.mark.parametrize(("container", "codec"), [("webm", "libvpx-vp9"), ("avi", "mpeg4")])
def test_other_containers_are_read(container, codec):
    clip = ClipReader(encode_clip(ramp(4), container=container, codec=codec))
    np.testing.assert_allclose(np.stack(list(clip.frames())), ramp(4), atol=6)
    assert clip.fps() == 12


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_front_cameras_clip_is_mirrored_back(rotation):
    frames = np.zeros((1, 32, 48, 3), np.uint8)
    frames[:, :16, :16] = 255
    (shown,) = ClipReader(encode_clip(frames, rotation=rotation, mirror=True)).frames()
    np.testing.assert_allclose(shown, np.fliplr(np.rot90(frames[0], rotation // 90)), atol=6)


def test_a_screen_recordings_rate_is_that_of_its_frames():
    assert ClipReader(encode_clip(ramp(4), 30, container="webm", codec="libvpx-vp9", gap=3)).fps() == 10


def test_sound_that_starts_late_stays_in_step():
    (samples,) = ClipReader(encode_clip(ramp(12), tone_hz=440, delay=0.5)).sound(16000, 1, Fraction(1))
    assert np.argmax(abs(samples) > 0.1) / 16000 == pytest.approx(0.5, abs=0.01)


def test_a_playlist_is_not_followed(tmp_path):
    (other := tmp_path / "other.mp4").write_bytes(encode_clip(ramp(2)))
    for playlist in (f"ffconcat version 1.0\nfile '{other}'\n", f"#EXTM3U\n#EXTINF:1,\n{other}\n#EXT-X-ENDLIST\n"):
        with pytest.raises(RequestError, match="is not an MP4"):
            probe(playlist.encode())


def test_an_array_must_hold_frames():
    np.save(file := io.BytesIO(), np.array([{}], dtype=object))
    with pytest.raises(RequestError, match="expected uint8"):
        probe(file.getvalue())


def test_a_slow_probe_is_ended(monkeypatch):
    monkeypatch.setattr(clip_probe, "TIME_LIMIT_S", 0.001)
    with pytest.raises(RequestError, match="to decode; send a smaller one"):
        probe(encode_clip(ramp(2)))


def test_frames_are_shrunk_only_to_bound_memory(monkeypatch):
    clip = ClipReader(encode_clip(ramp(4)))
    assert [frame.size for frame in clip.pictures(3, 16, 16)] == [(48, 32)] * 3
    monkeypatch.setattr(clips, "_MOST_KEPT_BYTES", 1000)
    assert [frame.size for frame in clip.pictures(3, 16, 16)] == [(24, 16)] * 3


@pytest.mark.parametrize("sound_comes_first", [True, False])
def test_a_models_sound_follows_the_sources_less_one_frame(sound_comes_first):
    shape = {"width": 16, "height": 16, "num_frames": 5, "fps": 12, "source_frames": 12}
    request = ResolvedRequest(prompt="a", num_inference_steps=1, seed=0, **shape)
    joiner, sound = ClipJoiner(encode_clip(ramp(12), tone_hz=440), request), AudioBuffer()
    own = np.tile(np.linspace(0, 1, 10000, dtype=np.float32), (2, 1))
    pieces = np.split(own, [500], axis=1)
    if sound_comes_first:
        sound = joiner.joined_sound(sound, pieces.pop(0), 24000)
    frames = np.concatenate(list(joiner.joined_frames(ramp(5, (16, 16)), sound)))
    for piece in pieces:
        sound = joiner.joined_sound(sound, piece, 24000)
    np.testing.assert_allclose(frames, np.concatenate([ramp(12, (16, 16)), ramp(5, (16, 16))[1:]]), atol=2)
    assert np.abs(np.fft.rfft(sound.samples()[0, :24000])).argmax() == 440
    np.testing.assert_equal(sound.samples()[:, 24000:], own[:, 2000:])
